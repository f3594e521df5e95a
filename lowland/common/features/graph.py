"""The graph that joins each image to those with the nearest features."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

BLOCK = 2048
SMOOTHING_STEPS = 10
# Chosen on validation images of CIFAR-10 and Fashion-MNIST, with even and with skewed classes.
NEIGHBORS = 10
ALPHA = 0.9
SHRINKAGE = 0.3  # of a covariance, toward a sphere


def nearest(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns each row's largest inner products with other rows, and their indices. Memory is linear in the rows."""
    count = min(count, len(points) - 1)
    values = points.new_full((len(points), count), -torch.inf)
    indices = torch.zeros_like(values, dtype=torch.long)
    for start in range(0, len(points), BLOCK):
        own = slice(start, start + BLOCK)
        for other in range(0, len(points), BLOCK):
            products = points[own] @ points[other : other + BLOCK].T
            if other == start:
                products.fill_diagonal_(-torch.inf)
            best, places = products.topk(min(count, products.shape[1]), sorted=False)
            values[own], kept = torch.cat([values[own], best], 1).topk(count)
            indices[own] = torch.cat([indices[own], places + other], 1).gather(1, kept)
    return values, indices


def neighbor_graph(points: Tensor, count: int) -> Tensor:
    """Returns the sparse D^-½ W D^-½ of unit vectors, with cubed cosines in W (Iscen et al., arXiv 1904.04717)."""
    cosines, others = nearest(points, count)
    pairs = torch.stack([torch.arange(len(points), device=points.device)[:, None].expand_as(others), others]).flatten(1)
    pairs, weights = torch.cat([pairs, pairs.flip(0)], 1), cosines.flatten().clamp(min=0).pow(3).repeat(2)
    scale = pairs[0].bincount(weights, len(points)).clamp(min=1e-12).rsqrt()
    weights = weights * scale[pairs[0]] * scale[pairs[1]]
    with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
        return torch.sparse_coo_tensor(pairs, weights, (len(points),) * 2, check_invariants=False).to_sparse_csr()


def smoothed(graph: Tensor, values: Tensor, alpha: float, steps: int = SMOOTHING_STEPS) -> Tensor:
    """Approaches the Z with (I - α S) Z = (1 - α) `values`."""
    result = values
    for _ in range(steps):
        result = alpha * (graph @ result) + (1 - alpha) * values
    return result


def smoothed_features(features: Tensor, classes: int) -> Tensor:
    """Returns unit vectors in which the images of a class lie closer together. It needs no label."""
    count = max(1, min(NEIGHBORS, round(len(features) / classes / 4)))  # more would reach into other classes
    points = normalize(features - features.mean(0))
    # Neighbors are mostly of one class, so the directions in which they differ say little, and are scaled down.
    differences = points - embedding_bag(nearest(points, count)[1], points, mode="mean")
    variances, axes = torch.linalg.eigh((differences.T @ differences).double())
    points = normalize(points @ (axes * (variances + SHRINKAGE * variances.mean() + 1e-12).rsqrt()).float())
    return normalize(smoothed(neighbor_graph(points, count), points, ALPHA))
