"""DomainBed's split of each domain into an "in" and an "out" part, image for image."""

import hashlib
from pathlib import PurePath

import numpy as np

from lowland.common.data.benchmarks import BENCHMARKS
from lowland.common.data.images import Rows
from lowland.common.data.table import ImageTable
from lowland.common.utils.console import warn


def warn_if_changed(name: str, table: ImageTable, rows: Rows) -> None:
    """Warns where these `rows` cannot be split as DomainBed splits the benchmark `name`."""
    published, images, classes = BENCHMARKS[name], len(rows), len(table.classes)
    if (images, classes) != (published.images, published.classes):
        today = " DomainBed's own download now gives 24,330." if name == "TerraIncognita" else ""
        warn(
            f"This copy of {name} has {images:,} images in {classes} classes, but the published tables used "
            f"{published.images:,} in {published.classes}, so the results are not quite comparable.{today}"
        )
    has_files = not name.endswith("MNIST")
    if has_files and not all(map(table.images.name, rows.tolist())):
        warn(
            f"This copy of {name} lacks its files' names, by which DomainBed orders the images. So the split has "
            "DomainBed's sizes, but other images. For the same ones, name DomainBed's folder in data.source."
        )


def domain_seed(trial: int, domain: int) -> int:
    return int(hashlib.md5(str((trial, domain)).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def in_and_out_parts(table: ImageTable, rows: Rows, fraction: float, trial: int) -> tuple[Rows, Rows]:
    """Returns the "in" parts of all domains, and the "out" parts, which have this fraction of each."""
    inside, outside = [], []
    for index, members in enumerate(table.by_domain(rows).values()):
        order = np.random.RandomState(domain_seed(trial, index)).permutation(len(members))
        shuffled, cut = _in_folder_order(table, members)[order], int(len(members) * fraction)
        inside.append(shuffled[cut:])
        outside.append(shuffled[:cut])
    return np.concatenate(inside), np.concatenate(outside)


def _in_folder_order(table: ImageTable, rows: Rows) -> Rows:
    """Sorts by class name and then by file name, as the images lie in DomainBed's folders."""

    def place(row: int) -> tuple[str, str]:
        return table.classes[table.labels[row]], PurePath(table.images.name(row)).name

    return np.array(sorted(rows.tolist(), key=place), np.int64)
