"""What there is to say of the images that share an origin."""

import numpy as np

from lowland.common.data.images import Rows
from lowland.common.data.split import Split, kinds_of_origins, listed_twice, with_labels, without
from lowland.common.data.table import SPLITS, ImageTable
from lowland.common.utils.console import counted, note, warn


def tell_of_origins(table: ImageTable, split: Split) -> None:
    """Says in one line how many images are kept together or left out, and warns of copies whose labels differ."""
    if table.is_benchmark:
        return
    sizes = np.bincount(table.origins[without(table.rows(*SPLITS), listed_twice(table, split.pool))])
    if len(shared := sizes[sizes > 1]):
        left_out = len(related_left_out(table, split))
        note(
            f"Keeping {shared.sum():,} images that share an origin ({kinds_of_origins(table)}) on one side of every "
            f"score, in groups of up to {shared.max():,}." + (f" That leaves out {left_out:,}." if left_out else "")
        )
    if pairs := conflicting_copies(table):
        first, second = map(table.name_of, pairs[0])
        images = counted(len(pairs), "image")
        warn(f"Another class has a copy of {images}, such as {first} and {second}. See `lowland check`.")


def related_left_out(table: ImageTable, split: Split) -> list[tuple[int, int]]:
    """Returns each image that has no role and shares an origin with a held-out one, with that one."""
    return _pairs(table.origins, without(table.rows(*SPLITS), split.rows), split.scored)


def conflicting_copies(table: ImageTable) -> list[tuple[int, int]]:
    """Returns the pairs of images that have the same pixels and different labels."""
    rows = with_labels(table, table.rows(*SPLITS))
    return [pair for pair in _pairs(table.likeness, rows, rows) if table.labels[pair[0]] != table.labels[pair[1]]]


def _pairs(keys: Rows, rows: Rows, others: Rows) -> list[tuple[int, int]]:
    """Pairs each of `rows` with the first of the `others` that has its key, if any has."""
    first = dict(zip(keys[others[::-1]].tolist(), others[::-1].tolist(), strict=True))
    return [(row, first[key]) for row, key in zip(rows.tolist(), keys[rows].tolist(), strict=True) if key in first]
