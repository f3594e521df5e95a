"""What both trainers share: the parts, the engine, the step and the batches. Nothing here imports a trainer."""
