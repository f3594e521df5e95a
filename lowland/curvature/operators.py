"""The Hessian and the Fisher matrix as operators, and their diagonals' estimates from single images' gradients."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import Literal

import numpy as np
import torch
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lowland.common.engine.recomputation import substituted, without_checkpointing
from lowland.curvature.landscape import Estimate, Landscape, Unmeasurable, require_memory
from lowland.utils.messages import needs_extra
from lowland.utils.randomness import seeded

TOLERANCE = 1e-2  # of the residual. An eigenvalue's own error is about the square of it.


class Curvature:
    def __init__(self, landscape: Landscape, kind: Literal["hessian", "fisher"], scale: Tensor | None = None) -> None:
        """A curvature matrix A that multiplies vectors. With a `scale` D, it is D A D."""
        if find_spec("curvlinops") is None:
            raise Unmeasurable(needs_extra("it", "measure"))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # from its own dependencies
            from curvlinops import GGNLinearOperator

        self.network = landscape.network
        self.scale = 1 if scale is None else scale
        self._product: Callable[[list[Tensor]], Sequence[Tensor]] = partial(_hessian_product, landscape)
        if kind == "fisher":  # under cross-entropy, it is the generalized Gauss-Newton matrix
            weights, chunks = list(self.network.weights.values()), landscape.chunks
            operator = GGNLinearOperator(landscape.model, landscape.loss, weights, chunks, check_deterministic=False)
            self._product = operator.__matmul__

    def __matmul__(self, vector: Tensor) -> Tensor:
        model = self.network.model
        with (
            sdpa_kernel(SDPBackend.MATH),  # the fused attention kernels have no second derivative
            without_checkpointing(),  # which torch.func refuses
            warnings.catch_warnings(action="ignore"),  # torch.func warns of its own insides
            # This restores a layer that the model holds twice, which curvlinops does not.
            substituted(model, dict(chain(model.named_parameters(), model.named_buffers()))),
        ):
            product = self._product(self.network.unflatten(self.scale * vector))
        return self.scale * self.network.flatten(product)

    def top(self, count: int = 1) -> tuple[Tensor, Tensor]:
        """The largest eigenvalues, downwards, and their eigenvectors as rows."""
        network, size = self.network, self.network.size
        count = min(count, size - 1)
        basis = min(size, max(8, 2 * count + 1))
        require_memory((2 * basis + count) * size * network.dtype.itemsize)

        def multiply(vector: np.ndarray) -> np.ndarray:
            return (self @ torch.tensor(vector.ravel(), device=network.device)).cpu().numpy()

        start = torch.randn(size, dtype=network.dtype, generator=torch.Generator().manual_seed(0)).numpy()
        operator = LinearOperator((size, size), multiply, dtype=start.dtype)
        try:
            values, vectors = eigsh(operator, count, which="LA", v0=start, ncv=basis, tol=TOLERANCE, maxiter=100)
        except ArpackError as error:
            raise Unmeasurable(f"the eigensolver gave up ({error})") from error
        return torch.from_numpy(values).flip(0), torch.from_numpy(vectors.T).flip(0).to(network.device)


@torch.enable_grad()
def _hessian_product(landscape: Landscape, vector: list[Tensor]) -> list[Tensor]:
    """Multiplies by the Hessian in two backward passes. curvlinops takes forward mode, which SiLU and Mish lack."""
    weights = {name: weight.detach().requires_grad_() for name, weight in landscape.network.weights.items()}
    for images, labels in landscape.chunks:
        with substituted(landscape.model, weights):
            logits = landscape.model(images)
        loss = landscape.loss(logits, labels) * len(images) / len(landscape.images)
        gradient = torch.autograd.grad(loss, list(weights.values()), create_graph=True, materialize_grads=True)
        # Not `grad`, which would pass over a function that has no second derivative, and say nothing.
        torch.stack([(piece * along).sum() for piece, along in zip(gradient, vector, strict=True)]).sum().backward()
    return [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights.values()]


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
