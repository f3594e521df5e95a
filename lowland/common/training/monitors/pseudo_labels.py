"""Watches the pseudo-labels. This is the only reader of hidden labels, and nothing that it computes trains."""

import torch
from torch import Tensor

from lowland.common.objective import PseudoLabels
from lowland.common.utils.console import warn_once
from lowland.common.utils.meter import Meter, Metrics


class PseudoLabelMonitor:
    def __init__(self, hidden_labels: Tensor, classes: list[str], commonest_share: float) -> None:
        """`hidden_labels` is -1 where a row has none. `commonest_share` is the largest class's share of those."""
        self.hidden_labels = hidden_labels
        self.classes = classes
        self.collapsed_share = (1 + commonest_share) / 2
        self._warned: set[str] = set()

    def observe(self, pseudo_labels: PseudoLabels, rows: Tensor, meter: Meter) -> None:
        classes, weights = pseudo_labels
        truth = self.hidden_labels[rows]
        counts = torch.zeros(len(self.classes), dtype=weights.dtype, device=rows.device).index_add_(0, classes, weights)
        meter.add("pseudo_labels/accepted", weights.mean())
        meter.add("pseudo_labels/accuracy", (weights * (classes == truth)).sum(), (weights * (truth >= 0)).sum())
        meter.add("pseudo_labels/classes", counts, weights.sum())

    def check(self, metrics: Metrics, progress: float) -> None:
        """Warns, once for each fault. `progress` is the share of the run that is done."""
        accepted = metrics.get("pseudo_labels/accepted")
        if accepted == 0 and progress >= 0.5:
            idle = "No pseudo-label is being accepted, so the unlabeled loss is zero."
            warn_once(self._warned, "idle", f"{idle} Train for longer, or lower the objective's threshold.")
        # The first few that are accepted often share a class, and that is no collapse.
        elif accepted and accepted >= 0.25:
            share, name = max(zip(metrics["pseudo_labels/classes"], self.classes, strict=True))
            if share > self.collapsed_share > metrics.get("pseudo_labels/accuracy", 0):
                message = (
                    f"{share:.0%} of the accepted pseudo-labels are '{name}'. Unless the unlabeled images are that "
                    "uneven, they have collapsed: raise the objective's threshold, or lower optimizer.lr."
                )
                warn_once(self._warned, "collapse", message)
