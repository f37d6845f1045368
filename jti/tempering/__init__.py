"""Paths, ladders, kernels and the legs that they make."""
