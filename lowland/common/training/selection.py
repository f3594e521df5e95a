"""Evaluates a run as it goes, and keeps the model that its validation images select."""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lowland.common.data.images import Rows
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.evaluation.linear_probe import probe
from lowland.common.evaluation.outputs import EvalLoader, confusions, shared_outputs
from lowland.common.evaluation.scores import accuracy, mean_accuracy, of_role
from lowland.common.methods.kinds import Averaging
from lowland.common.models.freezing import frozen_weights
from lowland.common.models.heads import with_head
from lowland.common.training.step import Step
from lowland.common.training.trainer import Trainer
from lowland.common.utils.console import warn
from lowland.common.utils.distributed import DistributedContext
from lowland.common.utils.meter import Metrics


class Selection:
    def __init__(
        self, trainer: Trainer, step: Step, preprocessing: Preprocessing, distributed: DistributedContext
    ) -> None:
        self.trainer = trainer
        self.network = step.network
        self.views = EvalLoader(trainer.catalog.images, preprocessing)
        self.distributed = distributed
        self.workers = int(step.settings.workers)
        self.average = step.average
        self.averaging = next(iter(trainer.method.of(Averaging)), None)
        """The name of the part whose average is the result, whatever the validation accuracy."""
        self.best: dict[str, Any] = {}
        """The selected `step`, its `weights` and its `confusions`, once there has been an evaluation."""

    @property
    def rule(self) -> str:
        if self.averaging and self.average:
            return "last" if self.average.why_empty() else self.averaging
        return self.trainer.selection if len(self.trainer.split.val) else "last"

    def validates_after(self, step: int) -> bool:
        return self.average is not None and self.average.validates_after(step)

    def evaluate(self, step: int) -> Metrics:
        """Scores the model, and selects it unless an earlier one did as well on the validation images."""
        metrics, raw = self.validate_average(step), self._classifier(self.network.model)
        by_kind = {"accuracy": raw}
        if self.average:
            by_kind = {"accuracy": self._classifier(self.average.model), "raw_accuracy": raw}
        models, sets = list(by_kind.values()), self.trainer.scored_sets()
        scores = confusions(
            models, self.trainer.catalog, self.views.preprocessing, sets, self.workers, self.distributed
        )
        score, to_beat = mean_accuracy(of_role(scores[0], "val")), self.accuracy("val")
        if self.averaging or score is None or to_beat is None or score > to_beat:
            frozen = frozen_weights(models[0])
            own = {
                name: each.to("cpu", copy=True) for name, each in models[0].state_dict().items() if name not in frozen
            }
            self.best = {"step": step, "weights": own | frozen, "confusions": scores[0]}
        if step == self.trainer.settings.steps and self.average and (reason := self.average.why_empty()):
            warn(reason)
        return metrics | {
            f"{kind}/{name}": accuracy(confusion)
            for kind, by_set in zip(by_kind, scores, strict=True)
            for name, confusion in by_set.items()
        }

    def restore(self, best: dict[str, Any]) -> None:
        """From a checkpoint, once the model has its weights back."""
        self.best = best
        for name, weight in frozen_weights(self.network.model).items():
            if name in best.get("weights", ()):
                best["weights"][name] = weight

    def accuracy(self, role: str) -> float | None:
        return mean_accuracy(of_role(self.best.get("confusions", {}), role))

    def __str__(self) -> str:
        return next(
            (f"{role} {score:.1%}" for role in ("val", "test") if (score := self.accuracy(role)) is not None), ""
        )

    def validate_average(self, step: int) -> Metrics:
        if not (self.average and self.averaging in self.trainer.method.declaring("needs_validation")):
            return {}
        model, domains = self._classifier(self.network.model), self.trainer.groups(self.trainer.split.val).values()
        loss = fmean(cross_entropy(*self._outputs_and_labels(model, rows)).item() for rows in domains)
        return self.average.observe(loss, step)

    def _classifier(self, model: nn.Module) -> nn.Module:
        """A self-supervised model gets a head that is fitted to the labeled images."""
        if self.trainer.objective.uses_labels:
            return model
        encoder = with_head(model, self.network.head, nn.Identity())
        features, labels = self._outputs_and_labels(encoder, self.trainer.split.labeled)
        device, classes = self.network.device, len(self.trainer.catalog.classes)
        return with_head(model, self.network.head, probe(features.to(device), labels.to(device), classes).to(device))

    def _outputs_and_labels(self, model: nn.Module, rows: Rows) -> tuple[Tensor, Tensor]:
        labels = torch.from_numpy(self.trainer.catalog.labels[rows])
        return shared_outputs(model, self.views, rows, self.workers, self.distributed), labels
