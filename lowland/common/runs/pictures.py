"""Pictures of batches and of results."""

import warnings
from pathlib import Path

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix
from torch import Tensor
from torchvision.utils import make_grid

from lowland.common.data.batches import Batch
from lowland.common.data.images import Pixels

ROW, MOST_DOMAINS = 8, 12


def view_grid(views: list[Tensor]) -> Pixels:
    """The first images of each domain, in whole rows."""
    rows = max(1, 4 // len(views))
    images = torch.cat([pixels[: rows * ROW] for pixels in views[:MOST_DOMAINS]]).permute(0, 3, 1, 2)
    return make_grid(images, nrow=ROW, pad_value=255).permute(1, 2, 0).numpy()


def confusion_picture(answers: Tensor, classes: list[str]) -> Pixels:
    with warnings.catch_warnings(action="ignore"):  # of sets with one class, or with many
        shares = 100 * confusion_matrix(*answers.numpy(), labels=range(len(classes)), normalize="true")
    figure = Figure(figsize=(6, 5.2), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class")
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= 30:
        axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(classes)), classes, parse_math=False)
    if len(classes) <= 12:
        for (row, column), share in np.ndenumerate(shares):
            color = "white" if share > 50 else "black"
            axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=color, size=8)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def save_view_sheet(batch: Batch, classes: list[str], domains: list[str], path: Path) -> None:
    """A row of labeled images for each domain, under their labels; then weak views above their strong ones."""
    rows = [(name or "labeled", views) for name, views in zip(domains, batch.labeled, strict=True)][:MOST_DOMAINS]
    rows += [(name, views[0]) for name, views in (("weak", batch.weak), ("strong", batch.strong)) if views]
    figure = Figure(figsize=(1.4 * ROW, 1.6 * len(rows)), layout="constrained")
    labels = [each.tolist() for each in batch.labels.split([len(view) for view in batch.labeled])][:MOST_DOMAINS]
    for (row, column), axes in np.ndenumerate(figure.subplots(len(rows), ROW, squeeze=False)):
        name, views = rows[row]
        axes.set(xticks=[], yticks=[], visible=column < len(views))
        axes.set_ylabel("" if column else name, parse_math=False)
        if column < len(views):
            axes.imshow(views[column].expand(-1, -1, 3).numpy())
            axes.set_title(classes[labels[row][column]] if row < len(labels) else "", size=9, parse_math=False)
    figure.savefig(path)
