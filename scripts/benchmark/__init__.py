"""The benchmark of the training step."""
