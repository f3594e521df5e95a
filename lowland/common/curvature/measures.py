"""The measures of one landscape. Each is worked out when it is asked for, and they share their costly pieces."""

from functools import cached_property

import torch
from torch import Tensor

from lowland.common.curvature.formulas import pac_bayes_kl
from lowland.common.curvature.landscape import Estimate, Landscape
from lowland.common.curvature.noise import fisher_diagonals, gradient_variance, signs
from lowland.common.curvature.operators import Curvature
from lowland.common.engine.network import unit
from lowland.common.methods.inconsistency import PerturbationSearch, PerturbationSettings
from lowland.common.methods.rules.asam import Asam
from lowland.common.methods.rules.sam import Sam
from lowland.common.utils.randomness import seeded

DAMPING = 1e-6
RANK = 10
SEARCH = PerturbationSettings(steps=3)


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
