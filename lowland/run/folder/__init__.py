"""A run's folder: what it holds, and how a released format is read."""
