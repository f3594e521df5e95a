"""What both trainers share. Nothing here imports a trainer."""
