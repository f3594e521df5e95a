"""IAM-S (Kim, Kim and Lee, arXiv 2605.31324)."""

from torch import Tensor

from lowland.common.context import Context
from lowland.common.methods.inconsistency import WorstOffset
from lowland.common.methods.kinds import Rule, Surface


class IamS(Rule, WorstOffset):
    """Steps along the gradient at the offset that changes the predictions most."""

    uses_unlabeled = True

    def gradient(self, surface: Surface, context: Context) -> Tensor:
        return surface.gradient(surface.probe.worst_offset(self))
