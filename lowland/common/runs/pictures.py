"""A picture of a batch, for `lowland check`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lowland.common.data.batches import Batch
from lowland.common.runs.tracking import MOST_DOMAINS, ROW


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
