"""Which rows of the catalog have which role, and the draws that both trainers make them with.

The draws use NumPy's legacy generator, whose stream is frozen, so a seed means the same split for good.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from lowland.common.data.catalog import Catalog
from lowland.common.data.images import Rows
from lowland.common.data.sources.base import UNKNOWN
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some
from lowland.common.utils.randomness import seed_for


@dataclass(frozen=True)
class Split:
    labeled: Rows
    unlabeled: Rows
    """The pool of unlabeled images, which includes the labeled ones."""
    val: Rows
    test: Rows
    oracle: Rows
    """The "out" part of a held-out domain, which only a report's `oracle` selection looks at."""

    @classmethod
    def roles(cls) -> list[str]:
        return [role.name for role in fields(cls)]


def with_labels(catalog: Catalog, rows: Rows) -> Rows:
    return rows[catalog.labels[rows] != UNKNOWN]


def require_every_class(catalog: Catalog, rows: Rows) -> None:
    counts = np.bincount(catalog.labels[rows], minlength=len(catalog.classes))
    if empty := [f"'{name}'" for name, count in zip(catalog.classes, counts, strict=True) if not count]:
        raise InputError(f"No labeled training image is of class {some(empty)}. Add some, or remove the class.")


def keep_labels(catalog: Catalog, rows: Rows, count: int, seed: int, where: str = "") -> Rows:
    """`count` of the labeled `rows`, as evenly over the classes as can be. A smaller count keeps a subset."""
    present = np.unique(catalog.labels[rows])
    if count > len(rows):
        raise InputError(
            f"data.labels is {count:,}, but there are only {len(rows):,} labeled training images{where}. "
            "Lower it, or set it to null to keep them all."
        )
    if count < len(present):
        raise InputError(f"data.labels is {count}, too few for one in each of {len(present)} classes{where}. Raise it.")
    kept = in_turns(catalog, rows, seed)[:count]
    counts = np.bincount(catalog.labels[kept])[present]
    if counts.min() != counts.max():
        warn(f"{count:,} labels cannot be spread evenly{where}: classes have {counts.min()} to {counts.max()} each.")
    return np.sort(kept)


def in_turns(catalog: Catalog, rows: Rows, seed: int) -> Rows:
    """The labeled `rows` in a random order in which the classes take turns."""
    labels, random = catalog.labels[rows], _legacy_generator(seed, "labels")
    turn = random.permutation(len(catalog.classes))[labels]
    return rows[np.lexsort((turn, _places_within_class(labels, random)))]


def hold_out(catalog: Catalog, rows: Rows, fraction: float, seed: int, split: str) -> Rows:
    """`fraction` of each class of the labeled `rows`, rounded up, but never a class's last image."""
    labels = catalog.labels[rows]
    sizes = np.bincount(labels)[labels]
    places = _places_within_class(labels, _legacy_generator(seed, split))
    held = rows[places < np.minimum(np.ceil(np.round(fraction * sizes, 6)), sizes - 1)]
    if not len(held):
        raise InputError(f"data.{split}={fraction} cannot be cut from classes of one image each. Set it to null.")
    return held


def without_held_out_copies(catalog: Catalog, split: Split) -> Split:
    """People often name a folder that holds everything as their unlabeled images, the test images included."""
    further = np.intersect1d(split.unlabeled, catalog.rows("unlabeled"))
    held_out = np.concatenate([split.val, split.test, split.oracle])
    copies = further[np.isin(catalog.hashes[further], catalog.hashes[held_out])]
    if len(copies):
        warn(f"Leaving out {len(copies):,} unlabeled images that are copies of validation or test images.")
    return replace(split, unlabeled=split.unlabeled[~np.isin(split.unlabeled, copies)])


def _legacy_generator(seed: int, purpose: str) -> np.random.RandomState:
    return np.random.RandomState(seed_for(seed, purpose) % 2**32)


def _places_within_class(labels: Rows, random: np.random.RandomState) -> Rows:
    """Each image's place in a random order of its class."""
    order = np.lexsort((random.permutation(len(labels)), labels))
    places = np.empty_like(order)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places
