"""Measures the pseudo-labels. This is the step's only reader of hidden labels, and nothing that it computes trains."""

import torch
from torch import Tensor

from lowland.common.objective import PseudoLabels
from lowland.common.utils.meter import Meter


class PseudoLabelMonitor:
    def __init__(self, hidden_labels: Tensor, classes: list[str], commonest_share: float) -> None:
        """`hidden_labels` is -1 where a row has none. `commonest_share` is the largest class's share of any labels."""
        self.hidden_labels = hidden_labels
        self.classes = classes
        self.commonest_share = commonest_share

    def observe(self, pseudo_labels: PseudoLabels, rows: Tensor, meter: Meter) -> None:
        classes, weights = pseudo_labels.classes, pseudo_labels.weights
        truth, zeros = self.hidden_labels[rows], weights.new_zeros(len(self.classes))
        meter.add("pseudo_labels/accepted", weights.mean())
        meter.add("pseudo_labels/accuracy", (weights * (classes == truth)).sum(), (weights * (truth >= 0)).sum())
        meter.add("pseudo_labels/classes", zeros.index_add(0, classes, weights), weights.sum())
        meter.add("pseudo_labels/guesses", zeros.index_add(0, classes, torch.ones_like(weights)), len(classes))
