"""The loss over a plane through the weights, for several domains and kinds of label."""

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.curvature.landscape import Landscape
from lowland.common.engine.network import Network

Surfaces = dict[str, dict[str, NDArray[np.float64]]]
"""By kind of label and by domain, the loss on a square grid."""


def random_plane(network: Network) -> Tensor:
    """Two directions, in which each filter is as long as the model's own (Li et al., arXiv 1712.09913)."""
    generator = torch.Generator().manual_seed(0)

    def direction(weight: Tensor) -> Tensor:
        if weight.ndim <= 1:
            return torch.zeros_like(weight)
        noise = torch.randn(weight.flatten(1).shape, generator=generator).to(weight)
        return (noise * (weight.flatten(1).norm(dim=1) / noise.norm(dim=1))[:, None]).view(weight.shape)

    return torch.stack([network.flatten(map(direction, network.weights.values())) for _ in range(2)])


@torch.no_grad()
def losses_over(landscape: Landscape, plane: Tensor, ticks: Tensor, labels: list[Tensor]) -> NDArray[np.float64]:
    """Returns the loss on a grid around the weights, shaped [labels, y, x]."""
    logits = (landscape.forward.at(x * plane[0] + y * plane[1]) for y in ticks.tolist() for x in ticks.tolist())
    losses = [[cross_entropy(each, targets).item() for targets in labels] for each in logits]
    return np.transpose(losses).reshape(len(labels), len(ticks), len(ticks))


def surface_figure(surfaces: Surfaces, ticks: Tensor, title: str) -> Figure:
    """A row for each kind of label. All panels show the rise over their own center, on one scale."""
    center = len(ticks) // 2
    rises = {
        (row, column): (kind, domain, grid - grid[center, center], grid[center, center])
        for row, (kind, by_domain) in enumerate(surfaces.items())
        for column, (domain, grid) in enumerate(by_domain.items())
    }
    every = np.stack([rise for _, _, rise, _ in rises.values()])
    levels = MaxNLocator(14).tick_values(every.min(), np.quantile(every, 0.97))
    rows, columns = (1 + last for last in max(rises))
    figure = Figure(figsize=(max(5, 2.2 * columns + 1.4), 2.4 * rows + 0.6), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, sharex=True, sharey=True)
    for place, (kind, domain, rise, loss) in rises.items():
        filled = panels[place].contourf(ticks, ticks, rise, levels, cmap="viridis", extend="max")
        panels[place].plot(0, 0, "w+")
        panels[place].set_title(f"{domain}\nloss {loss:.2f}".strip(), size=9, parse_math=False)
        panels[place].set(aspect="equal", ylabel="" if place[1] else kind)
    figure.colorbar(filled, ax=panels, label="rise of the loss", shrink=0.85)
    figure.suptitle(title, size=10, parse_math=False)
    return figure
