"""The step, the loop around it, and what that loop watches."""
