"""Local inconsistency (Kim, Kim and Lee, arXiv 2605.31324): S = max over ‖δ‖ ≤ ρ of mean KL(f(θ) ‖ f(θ + δ))."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from lowland.common.engine.network import ForwardOptions, Network, unit
from lowland.common.engine.passes import Pass
from lowland.common.methods.closure import CleanPass
from lowland.common.part import Part
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Around
from lowland.utils.meter import Meter
from lowland.utils.randomness import seed_for

FINEST_HALF_PRECISION_PERTURBATION = 8e-5  # for each weight; see docs/methods.md


def finest_in_half_precision(network: Network) -> float:
    return FINEST_HALF_PRECISION_PERTURBATION * math.sqrt(network.size)


class PerturbationSettings(Part):
    """How δ is found."""

    uses_unlabeled = True

    rho: Annotated[NonNegativeFloat, Around(3)] = 0.1
    """The length ρ of the perturbation δ."""
    steps: PositiveInt = 1
    """The number of power iterations that search for δ. With 3, the search has nearly converged."""
    noise: PositiveFloat = 3.0
    """The norm σ of the random first δ."""
    subsample: PositiveInt = 1
    """S covers only one in this many images, which makes S that many times cheaper. A number that does not divide
    `batch_size` is lowered to the nearest one that does."""

    @property
    def fixed_rho(self) -> float:
        """ρ, or infinity under `auto`, which keeps ρ above what the precision can resolve."""
        return self.rho if isinstance(self.rho, float) else math.inf

    @property
    def search_key(self) -> tuple[float, int, float, int]:
        return self.rho, self.steps, self.noise, self.subsample

    def needs_fp32(self, network: Network) -> bool:
        """Whether half precision would round δ away, or blur the gradient of S: two nearly equal ones subtracted."""
        return network.pretrained or min(self.fixed_rho, self.noise / 20) < finest_in_half_precision(network)

    def resolve_auto(self, settings: RunSettings) -> Self:
        divisors = [each for each in range(1, settings.batch_size + 1) if settings.batch_size % each == 0]
        return self.model_copy(update={"subsample": max(each for each in divisors if each <= self.subsample)})

    @property
    def image_stride(self) -> int:
        return self.subsample

    def clean_options(self, network: Network) -> ForwardOptions:
        return ForwardOptions(in_fp32=self.subsample == 1 and self.needs_fp32(network))

    def search(self, clean: CleanPass, rho: float | Tensor | None = None) -> "PerturbationSearch":
        """The step's one search, on the clean pass or on a sample of its images. `rho` is for one that varies."""
        if self.search_key not in clean.cache:
            searched: Pass = clean
            options = ForwardOptions(in_fp32=self.needs_fp32(clean.network))
            if self.subsample > 1 or (options.in_fp32 and not clean.options.in_fp32):
                # The companions are sampled too, so that BatchNorm sees the same mix of views as in the loss.
                sample = [view[:: self.subsample] for view in clean.views]
                companions = [view[:: self.subsample] for view in clean.companions]
                searched = Pass(clean.network, sample, seed_for(clean.step_seed, "sample"), False, options, companions)
            seed = seed_for(clean.step_seed, "probe")
            clean.cache[self.search_key] = PerturbationSearch(self, searched, seed, clean.predictions, rho)
        return clean.cache[self.search_key]


def mean_kl(logits: Tensor, other: Tensor) -> Tensor:
    """KL(softmax(logits) ‖ softmax(other)), averaged over the rows."""
    log_p, log_q = logits.log_softmax(1), other.log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1).mean()


@dataclass
class PerturbationSearch:
    """Finds δ for one pass, once, whichever parts ask for it."""

    settings: PerturbationSettings
    clean: Pass
    seed: int
    predictions: Callable[[Tensor], Tensor] = lambda logits: logits
    varying_rho: float | Tensor | None = None
    logged: bool = False

    @property
    def rho(self) -> float | Tensor:
        return self.settings.rho if self.varying_rho is None else self.varying_rho

    def divergence(self, clean: Tensor, perturbed: Tensor) -> Tensor:
        return mean_kl(self.predictions(clean), self.predictions(perturbed))

    @cached_property
    def perturbation(self) -> Tensor:
        """Finds δ by power iteration: near zero, the KL's gradient is the Fisher matrix times δ."""
        clean, settings = self.clean, self.settings
        delta = clean.noise(self.seed) * (settings.noise / math.sqrt(clean.network.size))
        for _ in range(settings.steps):
            delta = self.rho * unit(clean.ascent_grad(partial(self.divergence, clean.constant), delta))
        return delta

    def inconsistency(self) -> Tensor:
        """Returns S. δ is a constant, and the gradient flows through both sides of the KL."""
        logits = self.clean.logits if torch.is_grad_enabled() else self.clean.constant
        return self.divergence(logits, self.clean.at(self.perturbation))

    def log(self, inconsistency: Tensor, meter: Meter) -> None:
        meter.add("inconsistency/S", inconsistency)
        self.logged = True
