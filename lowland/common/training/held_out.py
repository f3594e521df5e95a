"""A run's predictions for labeled images that it did not train on, by which it is scored and calibrated."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.sources.base import UNKNOWN
from lowland.common.data.split import Split, folds_of
from lowland.common.evaluation.calibration import HeldOut, accuracy_interval
from lowland.common.evaluation.linear_probe import logistic_head
from lowland.common.runs.result import CrossValidation
from lowland.common.training.trainer import Trainer
from lowland.common.utils.console import each_warning_once, warn
from lowland.common.utils.progress import progress

FOLDS = 5


def cross_validate(
    trainer: Trainer, features: Tensor, logits_of: Callable[[Split, Rows], Tensor]
) -> tuple[HeldOut, CrossValidation] | None:
    """`logits_of` trains on a split, and gives that model's logits for some rows."""
    table, split, classes = trainer.table, trainer.split, len(trainer.table.classes)
    folds, units = folds_of(table, split.unlabeled, split.labeled, FOLDS, trainer.settings.split_seed)
    is_labeled = np.isin(split.unlabeled, split.labeled)
    if never := int((folds[is_labeled] == UNKNOWN).sum()):
        warn(
            f"Cross-validation cannot score {never:,} of the {len(split.labeled):,} labeled images, since a class "
            "would be left with none. Label at least two of each class, which are not copies or of one group."
        )
    if never == len(split.labeled):
        return None

    labels, places, logits, alone = torch.from_numpy(table.labels), [], [], []
    present = np.unique(folds[folds != UNKNOWN])
    with progress("cross-validating", len(present), "folds") as bar, each_warning_once():
        for fold in present:
            places.append(np.flatnonzero((folds == fold) & is_labeled))
            rows, pool = split.unlabeled[places[-1]], split.unlabeled[folds != fold]
            labeled = split.labeled[np.isin(split.labeled, pool)]
            logits.append(
                logits_of(replace(split, labeled=labeled, unlabeled=pool, test=rows[:0], oracle=rows[:0]), rows)
            )
            head = logistic_head(features[labeled], labels[labeled].to(features.device), classes)
            alone.append(head(features[rows].cpu()).argmax(1) == labels[rows])
            bar.advance()

    scored = np.concatenate(places)
    held_out = HeldOut.of(split.unlabeled[scored], torch.cat(logits), table.labels[split.unlabeled[scored]])
    return held_out, CrossValidation(
        accuracy=float(held_out.right.mean()),
        interval=list(accuracy_interval(held_out.right, units[scored])),
        labels_alone=torch.cat(alone).double().mean().item(),
        images=len(scored),
        folds=len(present),
    )
