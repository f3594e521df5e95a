"""The edge of stability under weight noise, and three indicators of the generalization gap."""

import math

from torch import Tensor

SUB_GAUSSIAN = 0.5  # R of the 0-1 loss, so a bound is on the gap in accuracy, and vacuous from 1 up
DEAD = 1e-12  # the floor under a weight's gradient variance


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
