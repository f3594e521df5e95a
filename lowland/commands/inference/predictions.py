"""The images that a finished run stored, and what its model says of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowland.data.images import Rows
from lowland.data.reading import find_images
from lowland.data.table import ImageTable
from lowland.heads.calibration import confidence_of
from lowland.models.backbone import Backbone
from lowland.models.embedding import embed, model_and_inputs
from lowland.models.scoring import Answers, scores_of, shared_outputs
from lowland.run.experiment import Experiment, Recipe
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes.keys import keys_with
from lowland.utils.messages import InputError
from lowland.utils.settings import Role

ON_THIS_MACHINE = "workers=auto", "device=auto"
"""Overrides for a stored recipe, which may have run on another machine."""


def require_only_locations(keys: Iterable[str], command: str, also: tuple[str, ...] = ()) -> None:
    reading = "data.layout", "data.columns", "data.skip_unreadable"
    allowed = (*keys_with(Role.LOCATION), *reading, "workers", "device", *also)
    if fixed := [key for key in keys if not any(f"{key}.".startswith(f"{each}.") for each in allowed)]:
        raise InputError(f"{fixed[0]} cannot change for a trained model. {command} takes: {', '.join(allowed)}.")


def experiment_of(recipe: Recipe, folder: RunFolder) -> Experiment:
    """Returns a run's recipe with its stored images and roles. Only `with_images` makes sure of the images."""
    if not (stored := folder.read_data(recipe.settings.data)):
        raise InputError(f"{folder.path} has no {folder.split.name}. Restore it from a copy.")
    return Experiment(recipe, *stored)


def with_images(experiment: Experiment, rows: Rows) -> Experiment:
    """Returns a stored experiment in which the images of `rows` can be opened."""
    return replace(experiment, table=find_images(experiment.table, rows, experiment.settings.data))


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
    logits: Tensor | None = None
    stated: str = ""
    """What the run says of these predictions, if it has scored them itself."""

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
        if self.stated:
            return self.stated
        scores = scores_of(self.answers(), self.table.classes)
        over = " (the mean over domains)" if len(self.sets) > 1 else ""
        after = ", after adapting to these images without their labels" if self.adapted else ""
        after += f", on {self.place}" if self.place else ""
        balanced = scores["balanced_accuracy"]
        return f"{self.role} accuracy {scores['accuracy']:.2%}{over}, balanced accuracy {balanced:.2%}{after}"


def predictions_of(backbone: Backbone, table: ImageTable, sets: dict[str, Rows], workers: int) -> Predictions:
    logits = logits_of(backbone, table, np.concatenate(list(sets.values())), workers)
    return Predictions("test", table, sets, logits.argmax(1).numpy(), confidence_of(logits, 1), logits=logits)


def logits_of(backbone: Backbone, table: ImageTable, rows: Rows, workers: int) -> Tensor:
    features = embed(backbone, table, rows, workers) if backbone.settings.frozen else None
    return shared_outputs(*model_and_inputs(backbone, table, features), rows, workers)
