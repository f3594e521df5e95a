"""IAM-S (Kim, Kim and Lee, arXiv 2605.31324)."""

from torch import Tensor

from lowland.common.context import Context
from lowland.common.methods.inconsistency import PerturbationSettings
from lowland.common.methods.kinds import LossClosure, Rule


class IamS(Rule, PerturbationSettings):
    """Steps along the gradient at the offset that changes the predictions most."""

    uses_unlabeled = True

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        return closure.gradient(closure.search.perturbation(self))
