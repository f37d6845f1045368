"""What a model and a run must pass."""
