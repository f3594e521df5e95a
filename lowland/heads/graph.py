"""The graph that joins each image to those with the nearest features."""

import math
import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from lowland.heads.parameters import DEFAULTS, HeadParameters

BLOCK = 2048
MOST_SEARCHED_EXACTLY, MOST_TO_WHITEN_BY = 20_000, 10_000
CELL, CELLS_SEARCHED = 256, 16  # of the approximate search


def nearest(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns each row's largest inner products with other rows, and their indices."""
    count = min(count, len(points) - 1)
    return _exactly(points, count) if len(points) <= MOST_SEARCHED_EXACTLY else _approximately(points, count)


def _exactly(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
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


def _approximately(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Clusters the rows into cells, and compares each only with those in its nearest cells, at 8 bits a value."""
    import faiss  # small pools do without it

    host = points.cpu().numpy()
    index = faiss.index_factory(host.shape[1], f"IVF{len(host) // CELL},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.train(host[:: CELL // 64])
    index.add(host)
    faiss.extract_index_ivf(index).nprobe = CELLS_SEARCHED
    products, found = (torch.from_numpy(each).to(points.device) for each in index.search(host, count + 1))
    is_no_neighbor = (found == torch.arange(len(found), device=found.device)[:, None]) | (found < 0)
    values, places = products.masked_fill(is_no_neighbor, -1).topk(count)
    return values, found.gather(1, places).clamp(min=0)


def neighbor_graph(points: Tensor, count: int) -> Tensor:
    """Returns the sparse D^-½ W D^-½ of unit vectors, with cubed cosines in W (Iscen et al., arXiv 1904.04717)."""
    cosines, others = nearest(points, count)
    pairs = torch.stack([torch.arange(len(points), device=points.device)[:, None].expand_as(others), others]).flatten(1)
    pairs, weights = torch.cat([pairs, pairs.flip(0)], 1), cosines.flatten().clamp(min=0).pow(3).repeat(2)
    scale = pairs[0].bincount(weights, len(points)).clamp(min=1e-12).rsqrt()
    weights = weights * scale[pairs[0]] * scale[pairs[1]]
    with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
        return torch.sparse_coo_tensor(pairs, weights, (len(points),) * 2, check_invariants=False).to_sparse_csr()


def smoothed(graph: Tensor, values: Tensor, alpha: float, steps: int) -> Tensor:
    """Approaches the Z with (I - α S) Z = (1 - α) `values`."""
    result = values
    for _ in range(steps):
        result = alpha * (graph @ result) + (1 - alpha) * values
    return result


def smoothed_features(features: Tensor, classes: int, params: HeadParameters = DEFAULTS) -> Tensor:
    """Returns unit vectors in which the images of a class lie closer together. It needs no label."""
    if len(features) < 2:  # which has no neighbor
        return normalize(features)
    count = max(1, min(params.neighbors, round(len(features) / classes / 4)))  # more would reach into other classes
    points = normalize(features - features.mean(0))
    # Neighbors are mostly of one class, so the directions in which they differ say little, and are scaled down.
    sample = points[:: math.ceil(len(points) / MOST_TO_WHITEN_BY)].contiguous()
    differences = sample - embedding_bag(nearest(sample, count)[1], sample, mode="mean")
    variances, axes = torch.linalg.eigh((differences.T @ differences).double())
    points = normalize(points @ (axes * (variances + params.shrinkage * variances.mean() + 1e-12).rsqrt()).float())
    return normalize(smoothed(neighbor_graph(points, count), points, params.smoothing, params.smoothing_steps))


def equal_spreads(features: Tensor, blocks: list[slice]) -> Tensor:
    """Returns the factor for each feature that gives every backbone's block the spread of the first."""
    spreads = [features[:, block].var(0, correction=0).sum().sqrt().clamp(min=1e-6) for block in blocks]
    return torch.cat([(spreads[0] / each).expand(b.stop - b.start) for each, b in zip(spreads, blocks, strict=True)])
