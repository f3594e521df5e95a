"""Runs and updates a model, at any precision and on any number of processes."""
