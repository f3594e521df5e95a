"""IAM-D (Kim, Kim and Lee, arXiv 2605.31324): local inconsistency as a penalty."""

from typing import Annotated

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context, Counts
from lowland.common.engine.network import ForwardOptions, Network, unit
from lowland.common.methods.closure import CleanPass, Penalty
from lowland.common.methods.inconsistency import PerturbationSettings
from lowland.common.methods.kinds import Regularizer
from lowland.common.part import Method, Scheduled
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Around, Fraction
from lowland.common.utils.randomness import seed_for

MOMENTUM = 0.9


class Iam(Regularizer, PerturbationSettings):
    """Penalizes local inconsistency (IAM-D), on labeled and unlabeled images alike."""

    static = True

    beta: Annotated[NonNegativeFloat, Around(10)] = 1.0
    """The weight β of S."""
    halve_rho_at: Fraction | None = None
    """The share of the run after which ρ is half as large."""
    carry: bool = False
    """Whether δ is carried from step to step, and not searched for afresh. This saves a third of the penalty's cost."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if isinstance(method.rule, PerturbationSettings) and (self.carry or self.search_key != method.rule.search_key):
            return "iam and iam-s share one δ. Give both the same rho, steps, noise and subsample, and do not carry it."
        if isinstance(method.rule, PerturbationSettings) and self.halve_rho_at:
            return "iam and iam-s share one δ, and iam-s keeps its ρ. Drop iam.halve_rho_at."
        if self.carry and settings.perturbation == "local":
            return "iam.carry keeps one δ for the whole batch. Set it to false, or set perturbation=shared."
        return None

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        halved = self.halve_rho_at is not None and step >= self.halve_rho_at * counts.steps
        return {"sign": 1 if seed_for(seed, "sign") % 2 else -1} if self.carry else {}, halved

    def clean_options(self, network: Network) -> ForwardOptions:
        # Its graph is held beside that of a perturbed pass.
        return super().clean_options(network)._replace(recompute_activations=self.subsample == 1)

    def penalty(self, clean: CleanPass, context: Context) -> Penalty:
        """The perturbed side's gradient is taken at once, so that memory never holds more than two passes."""
        search, memory = self.search(clean, self.rho / 2 if context.phase else self.rho), context.memory
        logits = search.clean.logits
        if self.carry:
            if "direction" not in memory:
                memory["direction"] = unit(search.clean.noise(search.seed))
            delta = context.scalars["sign"] * search.rho * memory["direction"]
        else:
            delta = search.perturbation
        perturbed = search.clean.at(delta)
        uphill = clean.network.gradient(search.divergence(logits.detach(), perturbed), pooled=False)
        inconsistency = search.divergence(logits, perturbed.detach())
        search.log(inconsistency, context.meter)

        def turn(uphill: Tensor) -> None:  # this gradient is a power iteration that costs nothing
            towards = context.scalars["sign"] * unit(uphill)
            memory["direction"] = unit(torch.lerp(towards, memory["direction"], MOMENTUM))

        return Penalty(self.beta, inconsistency, uphill, search.clean is clean, turn if self.carry else None)
