"""FixMatch's protocol: a few labels for each class, and every training image in the unlabeled pool."""

import numpy as np

from lowland.common.data.images import Rows
from lowland.common.data.long_tail import cut_long_tails
from lowland.common.data.split import Split, held_out_fold, hold_out, keep_labels, require_every_class, with_labels
from lowland.common.run_settings import RunSettings
from lowland.common.training.trainer import Trainer
from lowland.common.utils.errors import InputError, some


class SslTrainer(Trainer):
    Settings = RunSettings
    selection = "validation"
    crops = False

    def draw_split(self) -> Split:
        table, data, seed = self.table, self.settings.data, self.settings.split_seed
        train = table.rows("train")
        require_every_class(table, with_labels(table, train))
        given = self._given_labels(train)

        held = {split: with_labels(table, table.rows(split)) for split in ("test", "val")}
        further = table.rows("unlabeled")
        if data.folds:
            known = given if len(given) else with_labels(table, train)
            fold = held_out_fold(table, np.concatenate([train, further]), known, data.folds, data.fold, seed)
            held["test"] = np.intersect1d(fold, known)
            train, further, given = (np.setdiff1d(rows, fold) for rows in (train, further, given))
        for split, wanted in (("test", data.test), ("val", data.val)):
            if isinstance(wanted, float) and not len(held[split]):
                rows = np.setdiff1d(with_labels(table, train), given)
                held[split] = hold_out(table, rows, wanted, seed, split)
                train = np.setdiff1d(train, held[split])

        labeled = given if len(given) else with_labels(table, train)
        if data.imbalance:
            labeled, train = cut_long_tails(table, train, data, seed)
        elif isinstance(data.labels, int):
            labeled = keep_labels(table, labeled, data.labels, seed)
        pool = np.concatenate([train, further])
        return Split(labeled, pool, held["val"], held["test"], oracle=train[:0])

    def groups(self, rows: Rows) -> dict[str, Rows]:
        return {"": rows}

    def _given_labels(self, train: Rows) -> Rows:
        """The rows that `data.labels` lists, if it is a list."""
        listed = self.settings.data.labels
        if not isinstance(listed, list):
            return train[:0]
        if unusable := sorted(set(listed) - set(with_labels(self.table, train).tolist())):
            raise InputError(
                f"data.labels lists {some(unusable)}, which is not the index of a labeled training image. "
                f"There are {len(train):,}, counted from 0."
            )
        rows, counts = np.unique(listed, return_counts=True)
        if (counts > 1).any():
            raise InputError(f"data.labels lists {some(rows[counts > 1])} more than once. List indices, not classes.")
        require_every_class(self.table, rows)
        return rows
