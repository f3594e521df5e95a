"""Backbones, and their features and scores on a table of images."""
