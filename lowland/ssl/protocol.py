"""FixMatch's protocol: a few labels for each class, and every training image in the unlabeled pool."""

import numpy as np

from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.data.images import Rows
from lowland.data.sources.digits import BUILT_IN
from lowland.data.split import (
    Split,
    apart_from,
    cut_long_tails,
    held_out_fold,
    hold_out,
    keep_labels,
    require_classes_apart,
    require_every_class,
    with_labels,
)
from lowland.data.table import ImageTable
from lowland.utils.messages import InputError, some


def draw_split(table: ImageTable, settings: RunSettings, method: Method) -> Split:
    data, seed = settings.data, settings.split_seed
    train, further = table.rows("train"), table.rows("unlabeled")
    given = _listed_labels(table, train, data.labels) if isinstance(data.labels, list) else train[:0]

    if len(given) and table.is_benchmark and data.source not in BUILT_IN:
        _require_even(table, given)
    if not (settings.model.reads_names or data.teacher):
        require_every_class(table, given if len(given) else with_labels(table, train))

    held = {split: with_labels(table, table.rows(split)) for split in ("test", "val")}
    if not data.folds:  # before any label is drawn, so that there are as many as were asked for
        apart = apart_from(table, train, np.concatenate(list(held.values())))
        require_classes_apart(table, train, apart)
        train, given = apart, given[np.isin(given, apart)]
    else:
        known = given if len(given) else with_labels(table, train)
        fold = held_out_fold(table, np.concatenate([train, further]), known, data.folds, data.fold, seed)
        held["test"] = np.intersect1d(fold, known)
        train, further, given = (np.setdiff1d(rows, fold) for rows in (train, further, given))
    for split, wanted in (("test", data.test), ("val", data.val)):
        if isinstance(wanted, float) and not len(held[split]):
            held[split] = hold_out(table, np.setdiff1d(with_labels(table, train), given), wanted, seed, split)
            train = np.setdiff1d(train, held[split])

    labeled = given if len(given) else with_labels(table, train)
    if data.imbalance:
        labeled, train = cut_long_tails(table, train, data, seed)
    elif isinstance(data.labels, int):
        labeled = keep_labels(table, labeled, data.labels, seed)
    return Split(labeled, np.concatenate([train, further]), held["val"], held["test"], oracle=train[:0])


def _listed_labels(table: ImageTable, train: Rows, listed: list[int]) -> Rows:
    """Returns the rows that `data.labels` lists."""
    if unusable := sorted(set(listed) - set(with_labels(table, train).tolist())):
        raise InputError(
            f"data.labels lists {some(unusable)}, which is not the index of a labeled training image. "
            f"There are {len(train):,}, counted from 0."
        )
    rows, counts = np.unique(listed, return_counts=True)
    if (counts > 1).any():
        raise InputError(f"data.labels lists {some(rows[counts > 1])} more than once. List indices, not classes.")
    return rows


def _require_even(table: ImageTable, rows: Rows) -> None:
    counts = np.bincount(table.labels[rows], minlength=len(table.classes))
    if counts.max() - counts.min() > 1:
        raise InputError(
            f"The indices in data.labels give the classes {counts.min():,} to {counts.max():,} labels, so they were "
            f"probably made for a copy of {table.name} in another order. USB's follow torchvision's copy, so name that "
            "folder in data.source. For uneven classes, use data.imbalance."
        )
