"""Augmentation: the weak and strong views of an image."""
