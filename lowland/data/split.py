"""Which rows of the table have which role, and the draws that both tasks make them with.

Cuts and folds keep each unit whole. A unit is the images of one origin, numbered from 0.
The draws use NumPy's RandomState, whose stream is frozen, so a seed means the same split for good.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from lowland.data.images import UNKNOWN, Mask, Rows
from lowland.data.settings import DataSettings
from lowland.data.table import ImageTable, other_in
from lowland.utils.messages import InputError, some, warn
from lowland.utils.randomness import seed_for

MOST_UNLABELED, MOST_UNLABELED_OF_A_CLASS = 100_000, 500  # that a head is fitted to: the larger limit holds


def _classes_by_unit(units: Rows, labels: Rows) -> dict[int, tuple[Rows, Rows]]:
    """For each unit, its classes and how many images it has of each."""
    pairs, counts = np.unique(np.stack([units, labels]), axis=1, return_counts=True)
    names, starts = np.unique(pairs[0], return_index=True)
    classes, sizes = np.split(pairs[1], starts[1:]), np.split(counts, starts[1:])
    return dict(zip(names.tolist(), zip(classes, sizes, strict=True), strict=True))


def stratified_folds(units: Rows, labels: Rows, folds: int, random: np.random.RandomState) -> Rows:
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
    units, random = np.unique(table.origins[rows], return_inverse=True)[1], _generator(seed, split)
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


def folds_of(origins: Rows, labels: Rows, seen: Mask, folds: int, seed: int) -> tuple[Rows, Rows]:
    """Returns each row's fold and unit. A row with no label has the fold of its unit, and a `seen` one has none."""
    units, known = np.unique(origins, return_inverse=True)[1], labels != UNKNOWN
    of_unit = np.full(len(units), UNKNOWN)
    of_unit[units[known]] = stratified_folds(units[known], labels[known], folds, _generator(seed, "folds"))
    of_unit[units[seen]] = UNKNOWN
    return of_unit[units], units


def held_out_fold(table: ImageTable, pool: Rows, labeled: Rows, folds: int, fold: int, seed: int) -> Rows:
    """The rows of `pool` that a run on this fold must not train on."""
    labels = np.where(np.isin(pool, labeled), table.labels[pool], UNKNOWN)
    numbers, _ = folds_of(table.origins[pool], labels, np.isin(pool, table.seen), folds, seed)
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


def _generator(seed: int, purpose: str) -> np.random.RandomState:
    return np.random.RandomState(seed_for(seed, purpose) % 2**32)


def _places_within_class(labels: Rows, random: np.random.RandomState) -> Rows:
    """Each image's place in a random order of its class."""
    order = np.lexsort((random.permutation(len(labels)), labels))
    places = np.empty_like(order)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places


def long_tail(largest: int, imbalance: float, classes: int) -> Rows:
    """The size of each class. An `imbalance` below 1 puts the largest last."""
    return _floor(largest * _shares(imbalance, classes))


def cut_long_tails(table: ImageTable, rows: Rows, data: DataSettings, seed: int, where: str = "") -> tuple[Rows, Rows]:
    """Returns the labeled `rows` and all that are trained on, as in CIFAR-LT (Oh et al., arXiv 2106.05682).

    Images that never had a label all stay.
    """
    known, labeled, hidden = in_turns(table, with_labels(table, rows), seed), [], []
    members = {label: known[table.labels[known] == label] for label in np.unique(table.labels[known])}
    names, sizes = [table.classes[label] for label in members], np.array([len(each) for each in members.values()])

    def counts(key: str, largest: int | None, imbalance: float, free: Rows) -> Rows:
        most = int(_floor(free / _shares(imbalance, len(table.classes))[list(members)]).min())
        wanted = long_tail(largest or most, imbalance, len(table.classes))[list(members)]
        if len(short := np.flatnonzero(wanted > free)):
            raise InputError(
                f"{key}={largest} needs {wanted[short[0]]:,} images of class '{names[short[0]]}'{where}, and "
                f"{free[short[0]]:,} are free. " + (f"Lower it to {most}." if most else "Lower data.labels.")
            )
        return wanted

    imbalance = data.imbalance or 1
    with_label = counts("data.labels", cast(int | None, data.labels), imbalance, sizes)
    if not with_label.all():
        raise InputError(
            f"data.imbalance={imbalance:g} leaves class '{names[with_label.argmin()]}'{where} no label, since the "
            f"largest class has {with_label.max():,}. Lower it, or raise data.labels."
        )
    free = sizes - with_label
    without = counts("data.unlabeled_largest", data.unlabeled_largest, data.unlabeled_imbalance or imbalance, free)
    for each, first, further in zip(members.values(), with_label, without, strict=True):
        labeled.append(each[:first])
        hidden.append(each[first : first + further])
    return np.sort(np.concatenate(labeled)), np.sort(np.concatenate([*labeled, *hidden, np.setdiff1d(rows, known)]))


def _shares(imbalance: float, classes: int) -> NDArray[np.float64]:
    shares = imbalance ** -np.linspace(0, 1, classes)
    return shares / shares.max()


def _floor(values: NDArray[np.float64]) -> Rows:
    return np.floor(np.round(values, 6)).astype(np.int64)  # 1500 / 100 must not come out just under 15
