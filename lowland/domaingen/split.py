"""DomainBed's split of each domain into an "in" and an "out" part, image for image."""

import hashlib
from pathlib import PurePath

import numpy as np

from lowland.common.data.images import Rows
from lowland.common.data.table import ImageTable


def domain_seed(trial: int, domain: int) -> int:
    return int(hashlib.md5(str((trial, domain)).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def in_and_out(rows: Rows, fraction: float, seed: int) -> tuple[Rows, Rows]:
    shuffled = rows[np.random.RandomState(seed).permutation(len(rows))]
    cut = int(len(rows) * fraction)
    return shuffled[cut:], shuffled[:cut]


def in_folder_order(table: ImageTable, rows: Rows) -> Rows:
    """By class name and then by file name, as the images lie in DomainBed's folders, however the source lists them."""

    def place(row: int) -> tuple[str, str]:
        return table.classes[table.labels[row]], PurePath(table.images.name(row)).name

    return np.array(sorted(rows.tolist(), key=place), np.int64)
