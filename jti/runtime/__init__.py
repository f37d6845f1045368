"""Compiled programs, the devices that run them, and their budget."""
