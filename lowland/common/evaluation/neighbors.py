"""The graph that joins each image to those with the nearest features."""

import warnings

import torch
from torch import Tensor

BLOCK = 2048
SMOOTHING_STEPS = 10


def nearest(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each row, its largest inner products with other rows, and their indices. Memory is linear in the rows."""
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
    """The sparse D^-½ W D^-½ of unit vectors, with cubed cosines in W (Iscen et al., arXiv 1904.04717)."""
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
