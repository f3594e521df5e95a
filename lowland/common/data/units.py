"""Images that must not be parted, because a model that has seen one knows the others: copies, and a group's."""

import hashlib

import numpy as np

from lowland.common.data.catalog import Catalog
from lowland.common.data.images import Rows
from lowland.common.data.sources.base import UNKNOWN


def pixel_hash(catalog: Catalog, row: int) -> int:
    """The same for a copy in another lossless format."""
    digest = hashlib.sha256(catalog.images.open(row).convert("RGB").tobytes()).digest()
    return int.from_bytes(digest[:8], signed=True)


def units_of(catalog: Catalog, rows: Rows, labeled: Rows) -> Rows:
    """A number for each of `rows`, which those of a unit share. Only the `labeled` are compared by their pixels."""
    from scipy.sparse import coo_array, csgraph  # it takes a second to import

    decoded, grouped = np.flatnonzero(np.isin(rows, labeled)), np.flatnonzero(catalog.groups[rows] != UNKNOWN)
    keys = (
        (np.arange(len(rows)), catalog.hashes[rows]),
        (decoded, np.array([pixel_hash(catalog, row) for row in rows[decoded]], np.int64)),
        (grouped, catalog.groups[rows[grouped]]),
    )
    links = np.concatenate([_with_the_first_alike(places, values) for places, values in keys], axis=1)
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), (len(rows), len(rows)))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def class_counts(units: Rows, labels: Rows) -> Rows:
    """[unit, class]."""
    counts = np.zeros((units.max() + 1, labels.max() + 1), np.int64)
    np.add.at(counts, (units, labels), 1)
    return counts


def deal_folds(units: Rows, labels: Rows, folds: int, random: np.random.RandomState) -> Rows:
    """A fold for each labeled image, such that the folds are about equal in each class.

    It is UNKNOWN for an image that must always be trained on, or some class would have none.
    """
    counts = class_counts(units, labels)
    fold_of, held = np.full(len(counts), UNKNOWN), np.zeros((folds, counts.shape[1]), np.int64)
    shuffled = random.permutation(np.unique(units))
    for unit in shuffled[np.argsort(-counts[shuffled].sum(1), kind="stable")]:
        fold_of[unit] = np.lexsort((held.sum(1), held @ counts[unit]))[0]
        held[fold_of[unit]] += counts[unit]
    in_one_fold = (held > 0).sum(0) == 1
    fold_of[counts[:, in_one_fold].any(1)] = UNKNOWN
    return fold_of[units]


def cut_units(units: Rows, labels: Rows, fraction: float, random: np.random.RandomState) -> np.ndarray:
    """A mask of whole units with about `fraction` of each class, and never a class's last image."""
    counts = class_counts(units, labels)
    sizes, held, taken = counts.sum(0), np.zeros(counts.shape[1], np.int64), np.zeros(len(counts), bool)
    wanted = np.ceil(np.round(fraction * sizes, 6))
    for unit in random.permutation(np.unique(units)):
        more = held + counts[unit]
        nearer = abs(more - wanted).sum() < abs(held - wanted).sum()
        if (nearer or not held[counts[unit] > 0].any()) and (more < sizes)[sizes > 0].all():
            held, taken[unit] = more, True
    return taken[units]


def _with_the_first_alike(places: Rows, values: Rows) -> Rows:
    _, first, kinds = np.unique(values, return_index=True, return_inverse=True)
    return np.stack([places, places[first[kinds]]])
