"""The semi-supervised trainer, and the objectives that learn from pseudo-labels."""
