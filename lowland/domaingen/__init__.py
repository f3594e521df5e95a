"""The domain-generalization trainer, by the protocol of DomainBed's published tables."""
