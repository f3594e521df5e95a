"""Classifiers on arrays of features. None of this knows of a run."""
