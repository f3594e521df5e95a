"""IAM-S (Kim, Kim and Lee, arXiv 2605.31324)."""

from torch import Tensor

from lowland.common.inconsistency import Probe, WorstOffset
from lowland.common.rules import Rule, Surface


class IamS(Rule, WorstOffset):
    """Steps along the gradient at the offset that changes the predictions most."""

    uses_unlabeled = True

    def gradient(self, surface: Surface, probe: Probe) -> Tensor:
        return surface.gradient(probe.worst_offset(self))
