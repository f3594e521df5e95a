"""What would make a score too high, although the split is as it was asked for."""

import numpy as np

from lowland.common.data.sources.base import UNKNOWN
from lowland.common.data.split import Split
from lowland.common.data.table import ImageTable
from lowland.common.utils.console import warn


def warn_of_leaks(table: ImageTable, split: Split, cross_validates: bool) -> None:
    training = split.training
    for role, rows in (("test", split.test), ("validation", split.val)):
        if len(copies := rows[np.isin(table.pixel_hashes[rows], table.pixel_hashes[training])]):
            original = training[table.pixel_hashes[training] == table.pixel_hashes[copies[0]]][0]
            warn(
                f"{len(copies):,} of the {len(rows):,} {role} images are copies of training images, as "
                f"{table.name_of(copies[0])} is of {table.name_of(original)}. `lowland check` lists them."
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
