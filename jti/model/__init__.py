"""A model as the user writes it, and as the engine sees it."""
