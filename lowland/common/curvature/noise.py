"""Second moments of single images' gradients, weight by weight."""

import math

import torch
from torch import Tensor

from lowland.common.curvature.landscape import Estimate, Landscape, require_memory
from lowland.common.utils.randomness import seeded


def gradient_variance(landscape: Landscape) -> Tensor:
    """The diagonal of Σ, the covariance of the images' gradients."""

    def of_true_class(probabilities: Tensor, label: Tensor) -> Tensor:
        return (probabilities - torch.eye(len(probabilities), device=label.device)[label])[None]

    mean, squares = torch.zeros_like(landscape.weights), torch.zeros_like(landscape.weights)
    for count, gradient in enumerate(landscape.image_gradients(of_true_class), 1):  # Welford's way loses no digits
        surprise = gradient - mean
        mean.add_(surprise, alpha=1 / count)
        squares.addcmul_(surprise, surprise, value=1 - 1 / count)
    return squares / len(landscape.images)


def fisher_diagonals(landscape: Landscape, draws: int) -> tuple[Tensor, Estimate]:
    """An estimate of the Fisher matrix's diagonal for each of `draws`, and its trace.

    A draw mixes all labels, with random signs and the roots of their probabilities. That has the mean of one label
    sampled from the model, which for a confident model would almost always say nothing.
    """

    def of_mixed_labels(probabilities: Tensor, _: Tensor) -> Tensor:
        mix = probabilities.sqrt() * signs((draws, len(probabilities)), probabilities)
        return mix - mix.sum(1, keepdim=True) * probabilities

    require_memory(draws * landscape.weights.nbytes)
    diagonals, lengths = landscape.weights.new_zeros(draws, landscape.network.size), []
    with seeded(0, diagonals.device):
        for index, gradient in enumerate(landscape.image_gradients(of_mixed_labels)):
            diagonals[index % draws] += gradient.square_()
            lengths.append(gradient.sum())
    by_image = torch.stack(lengths).view(-1, draws).double()
    stderr = math.sqrt(by_image.var(1).sum() / draws) / len(by_image)
    return diagonals / len(by_image), Estimate(by_image.mean().item(), stderr)


def signs(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return 2 * torch.randint(2, shape, dtype=like.dtype, device=like.device) - 1
