"""IAM-S (Kim, Kim and Lee, arXiv 2605.31324)."""

import torch
from torch import Tensor

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.inconsistency import PerturbationSettings
from lowland.common.methods.kinds import Rule


class IamS(Rule, PerturbationSettings):
    """Steps along the gradient at the perturbation that changes the predictions most."""

    static = True

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {}, counts.logs_after(step + 1)

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        search = self.search(closure.clean)
        if context.phase and not search.logged:  # S itself costs one more pass, so only a logged step takes it
            with torch.no_grad():
                search.log(search.inconsistency(), context.meter)
        return closure.gradient(search.perturbation)
