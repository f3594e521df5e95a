"""From disk to a table of images, and its split."""
