"""Cuts and folds of whole units. A unit is the images of one origin, numbered from 0."""

import numpy as np

from lowland.common.data.images import UNKNOWN, Rows


def _classes_by_unit(units: Rows, labels: Rows) -> dict[int, tuple[Rows, Rows]]:
    """For each unit, its classes and how many images it has of each."""
    pairs, counts = np.unique(np.stack([units, labels]), axis=1, return_counts=True)
    names, starts = np.unique(pairs[0], return_index=True)
    classes, sizes = np.split(pairs[1], starts[1:]), np.split(counts, starts[1:])
    return dict(zip(names.tolist(), zip(classes, sizes, strict=True), strict=True))


def deal_folds(units: Rows, labels: Rows, folds: int, random: np.random.RandomState) -> Rows:
    """A fold for each labeled image, such that the folds are about equal in each class.

    It is UNKNOWN for an image that must always be trained on, or some class would have none. StratifiedGroupKFold
    would refuse such a class, and builds a dense matrix of units and classes.
    """
    by_unit, sizes = _classes_by_unit(units, labels), np.bincount(units)
    fold_of, held = np.full(len(sizes), UNKNOWN), np.zeros((folds, labels.max() + 1), np.int64)
    shuffled = random.permutation(np.unique(units))
    for unit in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        classes, counts = by_unit[unit]
        fold_of[unit] = np.lexsort((held.sum(1), held[:, classes] @ counts))[0]
        held[fold_of[unit], classes] += counts
    in_one_fold = (held > 0).sum(0) == 1
    fold_of[units[in_one_fold[labels]]] = UNKNOWN
    return fold_of[units]


def cut_units(units: Rows, labels: Rows, fraction: float, barred: Rows, random: np.random.RandomState) -> np.ndarray:
    """Returns a mask of units with about `fraction` of each class: none that is `barred`, nor a class's last."""
    by_unit, sizes = _classes_by_unit(units, labels), np.bincount(labels)
    held, taken, wanted = np.zeros_like(sizes), np.zeros(units.max() + 1, bool), np.ceil(np.round(fraction * sizes, 6))
    for unit in random.permutation(np.setdiff1d(units, barred)):
        classes, counts = by_unit[unit]
        more = held[classes] + counts
        nearer = abs(more - wanted[classes]).sum() < abs(held[classes] - wanted[classes]).sum()
        if (nearer or not held[classes].any()) and (more < sizes[classes]).all():
            held[classes], taken[unit] = more, True
    return taken[units]
