"""The long-tailed splits of CIFAR-LT (Oh et al., arXiv 2106.05682), for any data."""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from lowland.common.data.images import Rows
from lowland.common.data.settings import DataSettings
from lowland.common.data.split import in_turns, with_labels
from lowland.common.data.table import ImageTable
from lowland.common.utils.errors import InputError


def long_tail(largest: int, imbalance: float, classes: int) -> Rows:
    """The size of each class. An `imbalance` below 1 puts the largest last."""
    return _floor(largest * _shares(imbalance, classes))


def cut_long_tails(table: ImageTable, rows: Rows, data: DataSettings, seed: int, where: str = "") -> tuple[Rows, Rows]:
    """The labeled ones of `rows`, and all that are trained on. Images that never had a label all stay."""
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
