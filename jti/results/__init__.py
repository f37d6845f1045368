"""What users get back, and how it is shown."""
