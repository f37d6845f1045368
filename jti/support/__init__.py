"""Errors, files, optional dependencies and validation. The apps may use all of it."""
