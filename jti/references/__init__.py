"""Normalised densities that a leg can start from, and their fitting."""
