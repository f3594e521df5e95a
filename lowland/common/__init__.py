"""What both tasks share. Nothing here imports a task."""
