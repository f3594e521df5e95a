"""What is logged about a run and never changes it."""
