"""Functions of arrays of features: the neighbor graph, heads, validation and what to label. None knows of a run."""
