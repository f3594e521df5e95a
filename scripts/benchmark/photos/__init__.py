"""The benchmark of the photos recipe, on twelve data sets."""
