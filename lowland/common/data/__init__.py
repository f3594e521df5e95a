"""From the sources that a recipe names to batches on the device."""
