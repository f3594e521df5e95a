"""Domain generalization, by the protocol of DomainBed's published tables."""
