"""What a finished run's model says of labeled images."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.table import ImageTable
from lowland.common.evaluation.outputs import EvalLoader, shared_outputs
from lowland.common.evaluation.scores import balanced_accuracy, confusion_of, mean_accuracy
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils.distributed import SINGLE_PROCESS
from lowland.common.utils.stored import read_json
from lowland.inference.classifier import Classifier


@dataclass(frozen=True)
class Predictions:
    role: str
    """`test`, `validation` or `cross-validated`."""
    table: ImageTable
    sets: dict[str, Rows]
    """The rows of each domain, in the order of the predictions."""
    predicted: Rows
    confidence: NDArray[np.float64]
    adapted: bool = False
    """Whether the model trained on these images, without their labels."""

    @property
    def rows(self) -> Rows:
        return np.concatenate(list(self.sets.values()))

    @property
    def labels(self) -> Rows:
        return self.table.labels[self.rows]

    def confusions(self) -> dict[str, Tensor]:
        sizes, count = list(map(len, self.sets.values())), len(self.table.classes)
        labels, predicted = (torch.from_numpy(each).split(sizes) for each in (self.labels, self.predicted))
        return {
            name: confusion_of(true, said, count) for name, true, said in zip(self.sets, labels, predicted, strict=True)
        }

    def summary(self) -> str:
        counts = list(self.confusions().values())
        over = " (the mean over domains)" if len(counts) > 1 else ""
        balanced = balanced_accuracy(counts, self.table.classes)
        after = ", after adapting to these images without their labels" * self.adapted
        return f"{self.role} accuracy {mean_accuracy(counts):.2%}{over}, balanced accuracy {balanced:.2%}{after}"


def predictions_of(model: Classifier, table: ImageTable, sets: dict[str, Rows], workers: int) -> Predictions:
    rows = np.concatenate(list(sets.values()))
    if model._settings.frozen:  # the run has left their features in the cache
        logits = model._logits_of(model._embedding().of(table, rows, workers))
    else:
        views = EvalLoader(table.images, model._preprocessing)
        logits = shared_outputs(model._model, views, rows, workers, SINGLE_PROCESS)
    return Predictions("test", table, sets, logits.argmax(1).numpy(), logits.double().softmax(1).amax(1).numpy())


def held_out_predictions(folder: RunFolder, table: ImageTable) -> Predictions | None:
    """Those that a calibrated run has stored. `table` is its own."""
    if not (stored := folder.read_held_out()):
        return None
    role = "validation" if read_json(folder.split)["val"] else "cross-validated"
    return Predictions(role, table, {"": stored.rows}, stored.predicted, stored.confidence)
