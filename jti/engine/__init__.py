"""A run: its state, its next round of work, and its checkpoints."""
