"""The step, the loop around it, and how both are built from a recipe."""
