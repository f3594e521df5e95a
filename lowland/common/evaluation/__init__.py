"""A model's outputs on stored images, and their scores."""
