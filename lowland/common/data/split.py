"""Which rows of the table have which role, and the draws that both tasks make them with.

The draws use NumPy's RandomState, whose stream is frozen, so a seed means the same split for good.
"""

from dataclasses import dataclass, replace

import numpy as np

from lowland.common.data.images import UNKNOWN, Rows
from lowland.common.data.table import ImageTable
from lowland.common.data.units import cut_units, deal_folds, units_of
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some
from lowland.common.utils.randomness import seed_for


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


def require_every_class(table: ImageTable, rows: Rows, where: str = "") -> None:
    counts = np.bincount(table.labels[rows], minlength=len(table.classes))
    if empty := [f"'{name}'" for name, count in zip(table.classes, counts, strict=True) if not count]:
        raise InputError(f"No labeled training image{where} is of class {some(empty)}. Add some, or remove the class.")


def keep_labels(table: ImageTable, rows: Rows, count: int, seed: int, where: str = "") -> Rows:
    """`count` of the labeled `rows`, as evenly over the classes as can be. A smaller count keeps a subset."""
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
    """Cuts about `fraction` of each class of each domain from the labeled `rows`. Copies and groups stay whole."""
    strata = table.labels[rows] + len(table.classes) * (1 + table.domains[rows])
    held = rows[cut_units(units_of(table, rows), strata, fraction, _generator(seed, split))]
    if not len(held):
        raise InputError(
            f"data.{split}={fraction} cannot be cut, since a class would be left with no image. Set it to null."
        )
    return held


def folds_of(table: ImageTable, pool: Rows, labeled: Rows, folds: int, seed: int) -> tuple[Rows, Rows]:
    """The fold and the unit of each row of `pool`. Those that are not `labeled` have the fold of their unit, if any."""
    units, is_labeled = units_of(table, pool), np.isin(pool, labeled)
    of_unit = np.full(len(pool), UNKNOWN)
    labels = table.labels[pool[is_labeled]]
    of_unit[units[is_labeled]] = deal_folds(units[is_labeled], labels, folds, _generator(seed, "folds"))
    return of_unit[units], units


def held_out_fold(table: ImageTable, pool: Rows, labeled: Rows, folds: int, fold: int, seed: int) -> Rows:
    """The rows of `pool` that a run on this fold must not train on."""
    numbers, _ = folds_of(table, pool, labeled, folds, seed)
    if len(np.unique(numbers[numbers != UNKNOWN])) < folds:
        raise InputError(
            f"The {len(labeled):,} labeled images cannot fill {folds} folds, where copies and groups stay together "
            "and every class keeps an image to train on. Use fewer folds."
        )
    return pool[numbers == fold]


def without_shared_groups(table: ImageTable, split: Split) -> Split:
    """Leaves a group that has several roles only the first of test, validation and training."""

    def apart_from(rows: Rows, others: Rows) -> Rows:
        taken = np.setdiff1d(table.groups[others], UNKNOWN)
        return rows[~np.isin(table.groups[rows], taken)]

    kept = replace(split, val=apart_from(split.val, np.concatenate([split.test, split.oracle])))
    kept = replace(kept, labeled=apart_from(split.labeled, kept.scored), pool=apart_from(split.pool, kept.scored))
    if dropped := len(split.rows) - len(kept.rows):
        warn(f"Leaving out {dropped:,} images whose data.group also has images that are held out from them.")
        require_every_class(table, kept.labeled, " outside the held-out values of data.group")
    return kept


def without_scored_copies(table: ImageTable, split: Split) -> Split:
    """Drops the unlabeled copies of scored images, since people often name a folder that holds everything."""
    further = np.intersect1d(split.pool, table.rows("unlabeled"))
    copies = further[np.isin(table.likeness[further], table.likeness[split.scored])]
    if len(copies):
        warn(f"Leaving out {len(copies):,} unlabeled images that are copies of validation or test images.")
    return replace(split, pool=without(split.pool, copies))


def _generator(seed: int, purpose: str) -> np.random.RandomState:
    return np.random.RandomState(seed_for(seed, purpose) % 2**32)


def _places_within_class(labels: Rows, random: np.random.RandomState) -> Rows:
    """Each image's place in a random order of its class."""
    order = np.lexsort((random.permutation(len(labels)), labels))
    places = np.empty_like(order)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places
