"""The measures of one landscape, the edge of stability, and the indicators of the generalization gap.

Each measure is worked out when it is asked for, and they share their costly pieces.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from lowland.common.engine.network import unit
from lowland.common.methods.inconsistency import PerturbationSearch, PerturbationSettings
from lowland.common.methods.rules.asam import Asam
from lowland.common.methods.rules.sam import Sam
from lowland.curvature.landscape import Estimate, Landscape
from lowland.curvature.operators import Curvature, fisher_diagonals, gradient_variance, signs
from lowland.utils.randomness import seeded

SUB_GAUSSIAN = 0.5  # R of the 0-1 loss, so a bound is on the gap in accuracy, and vacuous from 1 up
DEAD = 1e-12  # the floor under a weight's gradient variance
DAMPING = 1e-6
RANK = 10
SEARCH = PerturbationSettings(steps=3)


def variational_factor(z: float, rate: float) -> float:
    """VF of arXiv 2506.12903: (2 / rate) VF is the real root of λ + λ³ / z = 2 / rate."""
    if z in (0, math.inf):
        return min(z, 1.0)
    return rate * math.sqrt(z / 3) * math.sinh(math.asinh(3 / rate * math.sqrt(3 / z)) / 3)


def stability_threshold(rate: float, slope: float, noise_variance: float) -> float:
    """`slope` is the gradient along the top eigenvector, and `noise_variance` is σ² / N_s."""
    return 2 / rate * variational_factor(slope**2 / noise_variance if noise_variance else math.inf, rate)


def pac_bayes_kl(eigenvalues: Tensor, coordinates: Tensor) -> float:
    """KL(N(θ, F⁻¹) ‖ N(0, 1)) on the span of some eigenvectors of F, along which θ has these `coordinates`."""
    return float((eigenvalues.log() - 1 + 1 / eigenvalues + coordinates.square()).sum() / 2)


def end_bound(distance: float, weights: int, labeled: int, batch_size: int, rate: float) -> float:
    """Wang and Mao's bound (arXiv 2211.10691), for weights that have moved this `distance` from their start."""
    return information_bound(weights * math.log1p(2 * batch_size * distance**2 / (rate * weights)), labeled)


def step_information(held_out: Tensor, trained: Tensor, labeled: int, batch_size: int) -> float:
    """One step's tr log(Σ^μ C⁻¹ / b), from the gradient variances. Without sampling noise, it is infinite."""
    if batch_size >= labeled:
        return math.inf
    noise = (labeled - batch_size) / (labeled - 1) * trained
    return float((held_out.clamp(min=DEAD) / noise.clamp(min=DEAD)).log().sum())


def information_bound(information: float, labeled: int) -> float:
    return SUB_GAUSSIAN * math.sqrt(max(information, 0) / labeled)


class Measures:
    def __init__(self, landscape: Landscape, probes: int, damping: float = DAMPING) -> None:
        """A sampled estimate takes `probes` draws, or a quarter as many where a draw costs several passes."""
        self.landscape = landscape
        self.probes = probes
        self.few_draws = max(2, probes // 4)
        self.damping = damping

    def local_inconsistency(self) -> Estimate:
        with torch.no_grad():
            searches = (PerturbationSearch(SEARCH, self.landscape.forward, seed) for seed in range(self.few_draws))
            found = [search.inconsistency() for search in searches]
        return Estimate.mean_of([each.item() for each in found])

    def hessian_top(self) -> Estimate:
        return Estimate(Curvature(self.landscape, "hessian").top()[0].item())

    def hessian_trace(self) -> Estimate:
        return self._trace()

    def fisher_top(self) -> Estimate:
        return Estimate(Curvature(self.landscape, "fisher").top()[0].item())

    def fisher_trace(self) -> Estimate:
        return self._fisher[1]

    def sam_sharpness(self) -> Estimate:
        return Estimate(self.landscape.rise(Sam().rho * unit(self.landscape.gradient)))

    def adaptive_sharpness(self) -> Estimate:
        return Estimate(self.landscape.rise(Asam().perturbation(self.landscape.network, self.landscape.gradient)))

    def riemannian_sharpness(self) -> Estimate:
        """Σ H_ii / F_ii. With the scale on both sides of H, each probe's result is as invariant as their mean."""
        return self._trace((self._fisher[0].mean(0) + self.damping).rsqrt())

    def noise_trace(self) -> Estimate:
        return Estimate(self._noise.sum().item())

    def noise_alignment(self) -> Estimate:
        def cosine(fisher: Tensor) -> float:  # in float64, where a confident model's tiny values can be squared
            return (unit(self._noise.double()) * unit(fisher.double())).sum().item()

        draws = self._fisher[0]
        jackknife = Estimate.mean_of([(len(draws) - 1) * cosine(draws.sum(0) - draw) for draw in draws])
        return Estimate(cosine(draws.sum(0)), jackknife.stderr)

    def pac_bayes_kl(self) -> Estimate:
        values, vectors = Curvature(self.landscape, "fisher").top(RANK)
        coordinates = (vectors @ self.landscape.weights).cpu()
        in_range = values > 1e-6 * values[0]
        return Estimate(pac_bayes_kl(values[in_range].double(), coordinates[in_range].double()))

    @cached_property
    def _noise(self) -> Tensor:
        return gradient_variance(self.landscape)

    @cached_property
    def _fisher(self) -> tuple[Tensor, Estimate]:
        return fisher_diagonals(self.landscape, self.few_draws)

    def _trace(self, scale: Tensor | None = None) -> Estimate:
        """Estimates the Hessian's trace with Hutchinson's probes."""
        hessian, weights = Curvature(self.landscape, "hessian", scale), self.landscape.weights
        with seeded(0, weights.device):
            probes = (signs(weights.shape, weights) for _ in range(self.probes))
            return Estimate.mean_of([(probe * (hessian @ probe)).sum().item() for probe in probes])
