"""The graph that joins each image to those with the nearest features.

The features' principal components are normalized, and whitened by the covariance of each row's difference from the mean
of its nearest neighbors. The result is smoothed over the neighbors' graph. In a large pool, the components come from a
sample, and the search for neighbors is approximate.
"""

import math
import warnings
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, pad

from lowland.heads.parameters import DEFAULTS, HeadParameters

BLOCK = 2048
MOST_SEARCHED_EXACTLY, MOST_TO_WHITEN_BY = 20_000, 10_000
SMOOTHING_STEPS, COMPONENTS_PER_CLASS = 10, 3
AVERAGING = 0.8  # the neighbors' share in each step of an average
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


def smoothed(graph: Tensor, values: Tensor, alpha: float, steps: int = SMOOTHING_STEPS) -> Tensor:
    """Approaches the Z with (I - α S) Z = (1 - α) `values`."""
    result = values
    for _ in range(steps):
        result = alpha * (graph @ result) + (1 - alpha) * values
    return result


class Pool(NamedTuple):
    """What the features of N rows show without any label."""

    axes: Tensor
    """[D, K], their first principal axes."""
    components: Tensor
    """[N, K], the features along those axes."""
    graph: Tensor
    points: Tensor
    """[N, K], smoothed over the graph. These are unit vectors, in which the rows of a class lie closer together."""

    @classmethod
    def of(cls, features: Tensor, classes: int, params: HeadParameters = DEFAULTS) -> Self:
        every = math.ceil(len(features) / MOST_TO_WHITEN_BY)
        axes = principal_axes(features[::every], max(params.components, COMPONENTS_PER_CLASS * classes))
        components = features @ axes
        if len(features) < 2:  # which has no neighbor
            return cls(axes, components, features.new_ones(1, 1), normalize(components))
        count = max(1, min(params.neighbors, round(len(features) / classes / 4)))  # more would reach other classes
        points = normalize(components - components.mean(0))
        # Neighbors are mostly of one class, so the directions in which they differ say little, and are scaled down.
        sample = points[::every].contiguous()
        differences = sample - embedding_bag(nearest(sample, count)[1], sample, mode="mean")
        variances, turn = torch.linalg.eigh((differences.T @ differences).double())
        points = normalize(points @ (turn * (variances + params.shrinkage * variances.mean() + 1e-12).rsqrt()).float())
        graph = neighbor_graph(points, count)
        return cls(axes, components, graph, normalize(smoothed(graph, points, params.smoothing)))

    def of_rows(self, rows: Tensor) -> Self:
        """Returns the components and points of some rows. The graph stays that of all."""
        return self._replace(components=self.components[rows], points=self.points[rows])

    def averaged(self, values: Tensor, steps: int) -> Tensor:
        """Returns each row's weighted mean of `values` [N, C], over itself and the rows so many `steps` away."""
        sums = smoothed(self.graph, pad(values, (0, 1), value=1), AVERAGING, steps)
        return sums[:, :-1] / sums[:, -1:]


def principal_axes(features: Tensor, count: int) -> Tensor:
    """Returns the orthonormal [D, count] along which the rows vary most, or fewer if the rows span fewer."""
    deviations = features - features.mean(0)
    if len(features) < features.shape[1]:
        return torch.linalg.svd(deviations.T, full_matrices=False).U[:, :count]
    return torch.linalg.eigh(deviations.T @ deviations).eigenvectors[:, -count:]


def equal_spreads(features: Tensor, blocks: list[slice]) -> Tensor:
    """Returns the factor for each feature that gives every block the spread of the first."""
    spreads = [features[:, block].var(0, correction=0).sum().sqrt().clamp(min=1e-6) for block in blocks]
    return torch.cat([(spreads[0] / each).expand(b.stop - b.start) for each, b in zip(spreads, blocks, strict=True)])
