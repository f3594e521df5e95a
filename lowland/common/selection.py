"""Evaluates a run as it goes, and keeps the model that its validation images select."""

from typing import Any

from lowland.common.data.preprocessing import Preprocessing
from lowland.common.evaluation import confusions
from lowland.common.meter import Metrics
from lowland.common.scores import accuracy, mean_accuracy, of_role
from lowland.common.step import Step
from lowland.common.team import Team
from lowland.common.trainer import Trainer


class Selection:
    def __init__(self, trainer: Trainer, step: Step, preprocessing: Preprocessing, team: Team) -> None:
        self.trainer = trainer
        self.preprocessing = preprocessing
        self.team = team
        self.workers = int(step.settings.workers)
        raw = step.network.model
        self.models = {"accuracy": step.average.model, "raw_accuracy": raw} if step.average else {"accuracy": raw}
        self.best: dict[str, Any] = {}
        """The selected `step`, its `weights` and its `confusions`, once there has been an evaluation."""

    def evaluate(self, step: int) -> Metrics:
        """Scores the model, and selects it unless an earlier one did as well on the validation images."""
        models, sets = list(self.models.values()), self.trainer.scored_sets()
        scores = confusions(models, self.trainer.catalog, self.preprocessing, sets, self.workers, self.team)
        score, to_beat = mean_accuracy(of_role(scores[0], "val")), self.accuracy("val")
        if score is None or to_beat is None or score > to_beat:
            weights = {name: tensor.cpu().contiguous().clone() for name, tensor in models[0].state_dict().items()}
            self.best = {"step": step, "weights": weights, "confusions": scores[0]}
        return {
            f"{kind}/{name}": accuracy(confusion)
            for kind, by_set in zip(self.models, scores, strict=True)
            for name, confusion in by_set.items()
        }

    def accuracy(self, role: str) -> float | None:
        return mean_accuracy(of_role(self.best.get("confusions", {}), role))

    def __str__(self) -> str:
        return next(
            (f"{role} {score:.1%}" for role in ("val", "test") if (score := self.accuracy(role)) is not None), ""
        )
