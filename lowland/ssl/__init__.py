"""The semi-supervised protocol, and the objectives that learn from pseudo-labels."""
