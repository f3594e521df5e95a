"""DomainBed's split of each domain into an "in" and an "out" part, image for image."""

import hashlib
from pathlib import PurePath

import numpy as np

from lowland.common.data.catalog import Catalog
from lowland.common.data.images import Rows


def domain_seed(trial: int, domain: int) -> int:
    return int(hashlib.md5(str((trial, domain)).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def in_and_out(rows: Rows, fraction: float, seed: int) -> tuple[Rows, Rows]:
    shuffled = rows[np.random.RandomState(seed).permutation(len(rows))]
    cut = int(len(rows) * fraction)
    return shuffled[cut:], shuffled[:cut]


def in_folder_order(catalog: Catalog, rows: Rows) -> Rows:
    """By class name and then by file name, as the images lie in DomainBed's folders, however the source lists them."""

    def place(row: int) -> tuple[str, str]:
        return catalog.classes[catalog.labels[row]], PurePath(catalog.images.name(row)).name

    return np.array(sorted(rows.tolist(), key=place), np.int64)
