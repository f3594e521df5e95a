"""Local inconsistency (Kim, Kim and Lee, arXiv 2605.31324): S = max over ‖δ‖ ≤ ρ of mean KL(f(θ) ‖ f(θ + δ))."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lowland.common.engine.network import Network, unit
from lowland.common.engine.passes import Pass
from lowland.common.settings import Around, Part
from lowland.common.utils.randomness import seed_for

FINEST_HALF_PRECISION_OFFSET = 8e-5  # for each weight; see docs/results.md


class PerturbationSettings(Part):
    """How δ is found."""

    uses_unlabeled = True

    rho: Annotated[NonNegativeFloat, Around(3)] = 0.1
    """The radius ρ of δ."""
    steps: PositiveInt = 1
    """Power iterations. 3 is close to converged."""
    noise: PositiveFloat = 3.0
    """The norm σ of the random first δ."""
    subsample: PositiveInt = 1
    """S covers one in this many of the batch's images, which cuts its cost as many times."""

    @property
    def search(self) -> tuple[float, int, float, int]:
        return self.rho, self.steps, self.noise, self.subsample

    def needs_fp32(self, weights: int, pretrained: bool) -> bool:
        """Whether half precision would round δ away, or blur the gradient of S: two nearly equal ones subtracted."""
        return pretrained or min(self.rho, self.noise / 20) / math.sqrt(weights) < FINEST_HALF_PRECISION_OFFSET


def mean_kl(logits: Tensor, other: Tensor) -> Tensor:
    """KL(softmax(logits) ‖ softmax(other)), averaged over the rows."""
    log_p, log_q = logits.log_softmax(1), other.log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1).mean()


class PerturbationSearch:
    """Finds δ for one pass, once, whichever parts ask for it."""

    def __init__(self, clean: Pass, seed: int, predictions: Callable[[Tensor], Tensor] = lambda logits: logits) -> None:
        self.clean = clean
        self.seed = seed
        self.predictions = predictions
        self._found: dict[tuple[float, ...], Tensor] = {}

    def divergence(self, clean: Tensor, perturbed: Tensor) -> Tensor:
        return mean_kl(self.predictions(clean), self.predictions(perturbed))

    def perturbation(self, settings: PerturbationSettings) -> Tensor:
        """δ by power iteration: near zero, the KL's gradient is the Fisher matrix times δ."""
        if settings.search not in self._found:
            clean = self.clean
            perturbation = clean.noise(self.seed) * (settings.noise / math.sqrt(clean.network.size))
            for _ in range(settings.steps):
                perturbation = settings.rho * unit(
                    clean.ascent_grad(partial(self.divergence, clean.constant), perturbation)
                )
            self._found[settings.search] = perturbation
        return self._found[settings.search]

    def inconsistency(self, settings: PerturbationSettings) -> Tensor:
        """S. δ is a constant, and the gradient flows through both sides of the KL."""
        logits = self.clean.logits if torch.is_grad_enabled() else self.clean.constant
        return self.divergence(logits, self.clean.at(self.perturbation(settings)))


def local_inconsistency(model: nn.Module, images: Tensor, rho: float = 0.1, steps: int = 1) -> Tensor:
    """The local inconsistency S of `model` on `images`, as a scalar that carries a gradient.

    `model` is any module that returns logits of shape [N, C]. It runs in the mode that it is in, and its weights,
    buffers and `.grad` fields stay as they are. `rho` is the radius, and `steps` the number of power iterations.
    The start of the search is drawn from torch's global generator, as a dropout mask is.
    """
    settings = PerturbationSettings(rho=float(rho), steps=steps)
    seed = int(torch.randint(2**62, (), device="cpu"))
    wants_graph = torch.is_grad_enabled()
    # The search needs gradients even when the caller only wants the number.
    with torch.inference_mode(False), torch.set_grad_enabled(wants_graph):
        clean = Pass(Network(model), [images], seed_for(seed, "masks"), update_statistics=False)
        return PerturbationSearch(clean, seed).inconsistency(settings)
