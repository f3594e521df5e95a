"""What a finished run's model says of images of a table."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.table import ImageTable
from lowland.common.evaluation.embedding import embed, model_and_inputs
from lowland.common.evaluation.outputs import shared_outputs
from lowland.common.evaluation.scores import Answers, scores_of
from lowland.common.models.backbone import Backbone


@dataclass(frozen=True)
class Predictions:
    role: str
    """`test`, `validation`, `cross-validated` or `unlabeled`."""
    table: ImageTable
    sets: dict[str, Rows]
    """The rows of each domain, in the order of the predictions."""
    predicted: Rows
    confidence: NDArray[np.float64]
    adapted: bool = False
    """Whether the model trained on these images, without their labels."""
    place: str = ""
    """What these images are, where their role does not say enough."""

    @property
    def rows(self) -> Rows:
        return np.concatenate(list(self.sets.values()))

    @property
    def labels(self) -> Rows:
        return self.table.labels[self.rows]

    def answers(self) -> Answers:
        pairs = torch.from_numpy(np.stack([self.labels, self.predicted]))
        return dict(zip(self.sets, pairs.split(list(map(len, self.sets.values())), dim=1), strict=True))

    def summary(self) -> str:
        scores = scores_of(self.answers(), self.table.classes)
        over = " (the mean over domains)" if len(self.sets) > 1 else ""
        after = ", after adapting to these images without their labels" if self.adapted else ""
        after += f", on {self.place}" if self.place else ""
        balanced = scores["balanced_accuracy"]
        return f"{self.role} accuracy {scores['accuracy']:.2%}{over}, balanced accuracy {balanced:.2%}{after}"


def predictions_of(backbone: Backbone, table: ImageTable, sets: dict[str, Rows], workers: int) -> Predictions:
    logits = logits_of(backbone, table, np.concatenate(list(sets.values())), workers)
    return Predictions("test", table, sets, logits.argmax(1).numpy(), logits.double().softmax(1).amax(1).numpy())


def logits_of(backbone: Backbone, table: ImageTable, rows: Rows, workers: int) -> Tensor:
    features = embed(backbone, table, rows, workers) if backbone.settings.frozen else None
    return shared_outputs(*model_and_inputs(backbone, table, features), rows, workers)
