"""Which rows of the table have which role, and the draws that both tasks make them with.

The draws use NumPy's RandomState, whose stream is frozen, so a seed means the same split for good.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from lowland.common.data.images import UNKNOWN, Rows
from lowland.common.data.table import ImageTable, other_in
from lowland.common.data.units import cut_units, deal_folds
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some
from lowland.common.utils.randomness import seed_for

MOST_UNLABELED, MOST_UNLABELED_OF_A_CLASS = 100_000, 500  # that a head is fitted to: the larger limit holds


@dataclass(frozen=True)
class Split:
    labeled: Rows
    pool: Rows
    """All that is trained on, with its labels or without."""
    val: Rows
    test: Rows
    oracle: Rows
    """The "out" part of a held-out domain, which only a report's `oracle` selection looks at."""

    @property
    def rows(self) -> Rows:
        """The rows that have any role."""
        return np.concatenate([self.training, self.scored])

    @property
    def scored(self) -> Rows:
        return np.concatenate([self.val, self.test, self.oracle])

    @property
    def training(self) -> Rows:
        """The pool, less the images that are scored. It has some of those only under `data.adapt`."""
        return without(self.pool, self.scored)


def without(rows: Rows, others: Rows) -> Rows:
    """Returns the `rows` that are not among `others`, in their order."""
    return rows[~np.isin(rows, others)]


def with_labels(table: ImageTable, rows: Rows) -> Rows:
    return rows[table.labels[rows] != UNKNOWN]


def fair_sample(table: ImageTable, rows: Rows, count: int) -> Rows:
    """Returns at most `count` of the `rows`, in their order. It goes by their hashes, so added images change few."""
    return rows[np.sort(table.hashes[rows].argsort(kind="stable")[:count])]


def apart_from(table: ImageTable, rows: Rows, held_out: Rows) -> Rows:
    """Returns the `rows` that share no origin with one that is `held_out`. A benchmark keeps them all."""
    return rows if table.is_benchmark else rows[~np.isin(table.origins[rows], table.origins[held_out])]


def require_every_class(table: ImageTable, rows: Rows, where: str = "") -> None:
    """Refuses labeled `rows` that lack any class but `other`."""
    empty = set(range(len(table.classes))) - set(table.labels[rows].tolist()) - {other_in(table.classes)}
    if names := [f"'{table.classes[label]}'" for label in sorted(empty)]:
        raise InputError(
            f"No labeled training image{where} is of class {some(names)}. Add some, or remove the class. "
            "The photos recipes can go by its name alone."
        )


def keep_labels(table: ImageTable, rows: Rows, count: int, seed: int, where: str = "") -> Rows:
    """`count` of the labeled `rows`, as evenly over the classes as can be. A smaller count keeps a subset."""
    if not count:
        return rows[:0]
    present = np.unique(table.labels[rows])
    if count > len(rows):
        raise InputError(
            f"data.labels is {count:,}, but there are only {len(rows):,} labeled training images{where}. "
            "Lower it, or set it to null to keep them all."
        )
    if count < len(present):
        raise InputError(f"data.labels is {count}, too few for one in each of {len(present)} classes{where}. Raise it.")
    kept = in_turns(table, rows, seed)[:count]
    counts = np.bincount(table.labels[kept])[present]
    if counts.min() != counts.max():
        warn(f"{count:,} labels cannot be spread evenly{where}: classes have {counts.min()} to {counts.max()} each.")
    return np.sort(kept)


def in_turns(table: ImageTable, rows: Rows, seed: int) -> Rows:
    """The labeled `rows` in a random order in which the classes take turns."""
    labels, random = table.labels[rows], _generator(seed, "labels")
    turn = random.permutation(len(table.classes))[labels]
    return rows[np.lexsort((turn, _places_within_class(labels, random)))]


def hold_out(table: ImageTable, rows: Rows, fraction: float, seed: int, split: str) -> Rows:
    """Cuts about `fraction` of each class of each domain from the labeled `rows`. Each origin stays whole."""
    if not len(rows):
        raise InputError(f"data.{split}={fraction} cannot be cut, since no image has a label. Set it to null.")
    strata = table.labels[rows] + len(table.classes) * (1 + table.domains[rows])
    units, random = _units(table, rows), _generator(seed, split)
    held = rows[cut_units(units, strata, fraction, units[np.isin(rows, table.seen)], random)]
    if not len(held):
        cause = "a class would be left with no image"
        if len(table.seen):
            cause = "the run in model.start_from has trained on the images"
        elif units.max() + 1 < len(rows):
            cause += f", where those that share an origin ({kinds_of_origins(table)}) stay together"
        hint = " If no column or name tells an origin, set data.group=null." if any(table.marks) else ""
        raise InputError(f"data.{split}={fraction} cannot be cut, since {cause}. Add images, or set it to null.{hint}")
    return held


def kinds_of_origins(table: ImageTable) -> str:
    """Names what joins any of the table's images."""
    counts = Counter(mark for own in table.marks for mark in own)
    return ", ".join(["copies", *sorted({mark.partition("=")[0] for mark, count in counts.items() if count > 1})])


def folds_of(table: ImageTable, pool: Rows, labeled: Rows, folds: int, seed: int) -> tuple[Rows, Rows]:
    """The fold and the unit of each row of `pool`. Those that are not `labeled` have the fold of their unit, if any."""
    units, is_labeled = _units(table, pool), np.isin(pool, labeled)
    of_unit = np.full(len(pool), UNKNOWN)
    labels = table.labels[pool[is_labeled]]
    of_unit[units[is_labeled]] = deal_folds(units[is_labeled], labels, folds, _generator(seed, "folds"))
    of_unit[units[np.isin(pool, table.seen)]] = UNKNOWN
    return of_unit[units], units


def held_out_fold(table: ImageTable, pool: Rows, labeled: Rows, folds: int, fold: int, seed: int) -> Rows:
    """The rows of `pool` that a run on this fold must not train on."""
    numbers, _ = folds_of(table, pool, labeled, folds, seed)
    if len(np.unique(numbers[numbers != UNKNOWN])) < folds:
        raise InputError(
            f"The {len(labeled):,} labeled images cannot fill {folds} folds, where those of one origin stay together "
            "and every class keeps an image to train on. Use fewer folds."
        )
    return pool[numbers == fold]


def without_shared_origins(table: ImageTable, split: Split) -> Split:
    """Leaves an origin that has several roles only the first of test, validation and training."""
    kept = replace(split, val=apart_from(table, split.val, np.concatenate([split.test, split.oracle])))
    labeled, pool = (apart_from(table, rows, kept.scored) for rows in (split.labeled, split.pool))
    # People often name a folder that holds everything in data.unlabeled, beside a benchmark too.
    further = np.intersect1d(pool, table.rows("unlabeled"))
    copies = further[np.isin(table.origins[further], table.origins[kept.scored])]
    return replace(kept, labeled=labeled, pool=without(pool, np.concatenate([copies, listed_twice(table, pool)])))


def listed_twice(table: ImageTable, pool: Rows) -> Rows:
    """Returns the rows of data.unlabeled whose files the `pool` also has from data.source."""
    further = table.rows("unlabeled")
    return further[np.isin(table.hashes[further], table.hashes[without(pool, further)])]


def require_classes_apart(table: ImageTable, before: Rows, after: Rows) -> None:
    """Refuses to go on where leaving out the relatives of held-out images has cost a class all its labels."""
    if len(lost := np.setdiff1d(table.labels[with_labels(table, before)], table.labels[after])):
        raise InputError(
            f"Every training image of class '{table.classes[lost[0]]}' shares an origin ({kinds_of_origins(table)}) "
            "with a held-out one, so no score would be fair. Hold out other images or, if no column or name tells an "
            "origin, set data.group=null."
        )


def _units(table: ImageTable, rows: Rows) -> Rows:
    return np.unique(table.origins[rows], return_inverse=True)[1]


def _generator(seed: int, purpose: str) -> np.random.RandomState:
    return np.random.RandomState(seed_for(seed, purpose) % 2**32)


def _places_within_class(labels: Rows, random: np.random.RandomState) -> Rows:
    """Each image's place in a random order of its class."""
    order = np.lexsort((random.permutation(len(labels)), labels))
    places = np.empty_like(order)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places
