"""The parts that both tasks share, and the kinds that they are of."""
