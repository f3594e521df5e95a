"""IAM-D (Kim, Kim and Lee, arXiv 2605.31324): local inconsistency as a penalty."""

from typing import Annotated, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.engine.network import DEFAULT_OPTIONS, ForwardOptions, Network, unit
from lowland.common.methods.closure import CleanPass, Penalty
from lowland.common.methods.inconsistency import PerturbationSearch, PerturbationSettings, finest_in_half_precision
from lowland.common.methods.kinds import Regularizer
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Around, Fraction
from lowland.utils.randomness import seed_for

MOMENTUM = 0.9
LARGEST_PENALTY = 0.005  # of iam.beta=auto. It is about what the authors' settings give under FixMatch.
# Of iam.rho=auto:
TARGET_S = 0.05  # not a share of the loss: S would raise the loss, and the loss S, until nothing is learned
FIRST_RHO, LEAST_RHO, MOST_RHO = 0.01, 1e-4, 10.0
LARGEST_CHANGE = 0.1


class Iam(Regularizer, PerturbationSettings):
    """Penalizes local inconsistency (IAM-D), on labeled and unlabeled images alike."""

    static = True

    rho: Annotated[Literal["auto"] | NonNegativeFloat, Around(3)] = 0.1  # type: ignore[assignment]
    """The length ρ of the perturbation δ. `auto` steers ρ so that S stays at 0.05."""
    beta: Annotated[Literal["auto"] | NonNegativeFloat, Around(10, auto=1.0)] = "auto"
    """The weight β of S. `auto` is 1, but beside an objective that uses unlabeled images, each step lowers it as
    far as it takes to keep β S at or below 0.005. A search draws fixed values around 1 in its place."""
    halve_rho_at: Fraction | None = None
    """The share of the run after which ρ is half as large."""
    carry: bool = False
    """Whether δ is carried from step to step, and not searched for afresh. This saves a third of the penalty's cost."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if self.rho == "auto" and (self.halve_rho_at or isinstance(method.rule, PerturbationSettings)):
            return "iam.halve_rho_at and iam-s need a fixed ρ. Set iam.rho to a number."
        if isinstance(method.rule, PerturbationSettings) and (self.carry or self.search_key != method.rule.search_key):
            return "iam and iam-s share one δ. Give both the same rho, steps, noise and subsample, and do not carry it."
        if isinstance(method.rule, PerturbationSettings) and self.halve_rho_at:
            return "iam and iam-s share one δ, and iam-s keeps its ρ. Drop iam.halve_rho_at."
        if self.carry and settings.perturbation == "local":
            return "iam.carry keeps one δ for the whole batch. Set it to false, or set perturbation=shared."
        return None

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        halved = self.halve_rho_at is not None and step >= self.halve_rho_at * counts.steps
        sign = 1 if seed_for(seed, "sign") % 2 else -1
        return ({"sign": sign} if self.carry else {}), halved

    def clean_options(self, network: Network) -> ForwardOptions:
        if self.beta == 0:  # S is only logged, so the loss runs as it would without this part
            return DEFAULT_OPTIONS
        # Its graph is held beside that of a perturbed pass.
        return super().clean_options(network)._replace(recompute_activations=self.subsample == 1)

    def penalty(self, clean: CleanPass, context: Context) -> Penalty:
        """Returns S. The perturbed side's gradient is taken at once, so memory never holds more than two passes."""
        search = self.search(clean, self._rho(clean.network, context))
        logits = search.clean.logits
        perturbed = search.clean.at(self._carried(search, context) if self.carry else search.perturbation)
        uphill = clean.network.gradient(search.divergence(logits.detach(), perturbed), all_reduce=False)
        inconsistency = search.divergence(logits, perturbed.detach())
        search.log(inconsistency, context.meter)
        if self.rho == "auto":
            self._steer_rho(inconsistency.detach(), clean.network, context)
        if self.carry:
            self._turn(clean.network.all_reduce(uphill.clone()), context)
        return Penalty(self._beta(inconsistency.detach(), context), inconsistency, uphill, search.clean is clean)

    def _rho(self, network: Network, context: Context) -> float | Tensor:
        if self.rho != "auto":
            return self.rho / (2 if context.phase else 1)
        if "rho" not in context.memory:
            first = max(FIRST_RHO, self._least_rho(network))
            context.memory["rho"] = torch.full((), first, dtype=network.dtype, device=network.device)
        return context.memory["rho"]

    def _carried(self, search: PerturbationSearch, context: Context) -> Tensor:
        if "direction" not in context.memory:
            context.memory["direction"] = unit(search.clean.noise(search.seed))
        return context.scalars["sign"] * search.rho * context.memory["direction"]

    def _turn(self, uphill: Tensor, context: Context) -> None:
        """Turns the carried δ toward the perturbed side's gradient, which is a power iteration that costs nothing."""
        towards = context.scalars["sign"] * unit(uphill)
        context.memory["direction"] = unit(torch.lerp(towards, context.memory["direction"], MOMENTUM))

    def _beta(self, inconsistency: Tensor, context: Context) -> float | Tensor:
        if self.beta != "auto":
            return self.beta
        if not context.objective_uses_unlabeled:
            return 1.0
        beta = LARGEST_PENALTY / inconsistency.clamp(min=LARGEST_PENALTY)
        context.meter.add("inconsistency/beta", beta)
        return beta

    def _steer_rho(self, inconsistency: Tensor, network: Network, context: Context) -> None:
        rho = context.memory["rho"]
        shortfall = ((TARGET_S - inconsistency) / (TARGET_S + inconsistency.abs())).nan_to_num(0)
        context.meter.add("inconsistency/rho", rho)
        context.meter.add("inconsistency/shortfall", shortfall)
        context.memory["rho"] = (rho * (LARGEST_CHANGE * shortfall).exp()).clamp(self._least_rho(network), MOST_RHO)

    def _least_rho(self, network: Network) -> float:
        exact = network.precision == "fp32" or self.needs_fp32(network)
        return LEAST_RHO if exact else finest_in_half_precision(network)
