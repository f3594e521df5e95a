"""IAM-D (Kim, Kim and Lee, arXiv 2605.31324): local inconsistency as a penalty."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Memory
from lowland.common.engine.network import unit
from lowland.common.methods.inconsistency import PerturbationSearch, PerturbationSettings
from lowland.common.settings import Around
from lowland.common.utils.randomness import seed_for

if TYPE_CHECKING:
    from lowland.common.methods.method import Method
    from lowland.common.run_settings import RunSettings

MOMENTUM = 0.9


class Penalty(NamedTuple):
    """The gradient of S is that of `inconsistency`, whose graph is the clean pass alone, plus `perturbed_side`."""

    inconsistency: Tensor
    perturbed_side: Tensor


class Iam(PerturbationSettings):
    """Penalizes local inconsistency (IAM-D), on labeled and unlabeled images alike."""

    beta: Annotated[NonNegativeFloat, Around(10)] = 1.0
    """The weight β of S."""
    carry: bool = False
    """Whether δ is carried from step to step, and not searched for afresh. This saves a third of the penalty's cost."""

    def objection(self, method: "Method", settings: "RunSettings") -> str | None:
        if isinstance(method.rule, PerturbationSettings) and (self.carry or self.search != method.rule.search):
            return "iam and iam-s share one δ. Give both the same rho, steps, noise and subsample, and do not carry it."
        if self.carry and settings.perturbation == "local":
            return "iam.carry keeps one δ for the whole batch. Set it to false, or set perturbation=shared."
        return None

    def penalty(self, search: PerturbationSearch, memory: Memory) -> Penalty:
        clean = search.clean
        logits = clean.logits
        if self.carry:
            if "direction" not in memory:
                memory["direction"] = unit(clean.noise(search.seed))
            sign = 1 if seed_for(search.seed, "sign") % 2 else -1
            perturbation = sign * self.rho * memory["direction"]
        else:
            perturbation = search.perturbation(self)
        perturbed = clean.at(perturbation)
        uphill = clean.network.gradient(search.divergence(logits.detach(), perturbed))
        if self.carry:  # this gradient is a power iteration that costs nothing
            memory["direction"] = unit(torch.lerp(sign * unit(uphill), memory["direction"], MOMENTUM))
        return Penalty(search.divergence(logits, perturbed.detach()), uphill)
