"""The batches that both trainers draw, and their images' views."""
