"""What would make a score too high, although the split is as it was asked for."""

import numpy as np

from lowland.common.data.images import UNKNOWN, Rows
from lowland.common.data.split import Split
from lowland.common.data.table import ImageTable
from lowland.common.utils.console import warn


def copies_of_training_images(table: ImageTable, split: Split, rows: Rows) -> list[tuple[int, int]]:
    """Returns each of `rows` that is a copy of a training image, with that image."""
    training = split.training[::-1]
    originals = dict(zip(table.likeness[training].tolist(), training.tolist(), strict=True))
    return [(row, originals[table.likeness[row]]) for row in rows.tolist() if table.likeness[row] in originals]


def warn_of_leaks(table: ImageTable, split: Split, cross_validates: bool) -> None:
    training = split.training
    for role, rows in (("test", split.test), ("validation", split.val)):
        if copies := copies_of_training_images(table, split, rows):
            copy, original = map(table.name_of, copies[0])
            warn(
                f"{len(copies):,} of the {len(rows):,} {role} images are copies of training images, as "
                f"{copy} is of {original}. `lowland check` lists them."
            )
    for column, groups in table.likely_groups.items():
        held_out, labeled = (groups[rows][groups[rows] != UNKNOWN] for rows in (split.scored, split.labeled))
        shared = np.intersect1d(held_out, groups[training])
        if cross_validates:
            shared = np.union1d(shared, np.flatnonzero(np.bincount(labeled) > 1))
        if len(shared):
            warn(
                f"{len(shared):,} values of the column '{column}' have images that are trained on and others that are "
                f"scored, which may flatter the score. data.group={column} keeps each on one side."
            )
