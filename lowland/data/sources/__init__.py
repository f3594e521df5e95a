"""A reader for each form that data comes in."""
