"""Evaluates a run as it goes, and keeps the model that its validation images select."""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lowland.common.data.images import Rows
from lowland.common.evaluation.linear_probe import probe
from lowland.common.evaluation.outputs import Inputs, confusions, shared_outputs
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
    def __init__(self, trainer: Trainer, step: Step, views: Inputs, distributed: DistributedContext) -> None:
        self.trainer = trainer
        self.network = step.network
        self.views = views
        self.distributed = distributed
        self.workers = int(step.settings.workers)
        self.average = step.average
        self.averaging = next(
            (name for name, part in trainer.method.of(Averaging).items() if part.last_step_wins), None
        )
        """The name of the part whose average is the result, whatever the validation accuracy."""
        self.trained: dict[str, Any] = {}
        """The `step`, `weights` and `confusions` of the best evaluation after step 0, once there has been one."""
        self.start: dict[str, Any] = {}
        """Those of step 0, where it is evaluated."""

    @property
    def best(self) -> dict[str, Any]:
        """A tie goes to the trained model, since a few validation images often cannot tell the two apart."""
        if self.start and self.trained and len(self.trainer.split.val):
            return max(self.trained, self.start, key=lambda each: _accuracy(each, "val") or 0)
        return self.trained or self.start

    @property
    def rule(self) -> str:
        if self.averaging and self.average and self.best is not self.start:
            return "last" if self.average.why_empty() else self.averaging
        return self.trainer.selection if len(self.trainer.split.val) else "last"

    def validates_after(self, step: int) -> bool:
        return self.average is not None and self.average.validates_after(step)

    def evaluate(self, step: int) -> Metrics:
        """Scores the model, and selects it unless an earlier one did as well on the validation images."""
        metrics, raw = self.validate_average(step) if step else {}, self._classifier(self.network.model)
        by_kind = {"accuracy": raw}
        if self.average and step:
            by_kind = {"accuracy": self._classifier(self.average.model), "raw_accuracy": raw}
        models, sets = list(by_kind.values()), self.trainer.scored_sets()
        scores = confusions(models, self.trainer.table, self.views, sets, self.workers, self.distributed)
        score, to_beat = mean_accuracy(of_role(scores[0], "val")), _accuracy(self.trained, "val")
        if self.averaging or score is None or to_beat is None or score > to_beat:
            frozen = frozen_weights(models[0])
            own = {
                name: each.to("cpu", copy=True) for name, each in models[0].state_dict().items() if name not in frozen
            }
            (self.trained if step else self.start).update(step=step, weights=own | frozen, confusions=scores[0])
        if step == self.trainer.settings.steps and self.average and (reason := self.average.why_empty()):
            warn(reason)
        return metrics | {
            f"{kind}/{name}": accuracy(confusion)
            for kind, by_set in zip(by_kind, scores, strict=True)
            for name, confusion in by_set.items()
        }

    def restore(self, trained: dict[str, Any], start: dict[str, Any]) -> None:
        """From a checkpoint, once the model has its weights back."""
        self.trained, self.start = trained, start
        frozen = frozen_weights(self.network.model)
        for weights in (each["weights"] for each in (trained, start) if each):
            weights.update({name: weight for name, weight in frozen.items() if name in weights})

    def accuracy(self, role: str) -> float | None:
        return _accuracy(self.best, role)

    def logits(self, rows: Rows) -> Tensor:
        """Those of the selected model, whose head must be known."""
        weights, head = self.best["weights"], self.network.head
        linear = nn.utils.skip_init(nn.Linear, *weights[f"{head}.weight"].shape[::-1], device=self.network.device)
        model = with_head(self.network.model, head, linear)
        model.load_state_dict(weights)
        return self._outputs_and_labels(model, rows)[0]

    def __str__(self) -> str:
        return next(
            (f"{role} {score:.1%}" for role in ("val", "test") if (score := self.accuracy(role)) is not None), ""
        )

    def validate_average(self, step: int) -> Metrics:
        averaging = self.trainer.method.averaging
        if not (self.average and averaging and averaging.needs_validation):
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
        device, classes = self.network.device, len(self.trainer.table.classes)
        return with_head(model, self.network.head, probe(features.to(device), labels.to(device), classes).to(device))

    def _outputs_and_labels(self, model: nn.Module, rows: Rows) -> tuple[Tensor, Tensor]:
        labels = torch.from_numpy(self.trainer.table.labels[rows])
        return shared_outputs(model, self.views, rows, self.workers, self.distributed), labels


def _accuracy(evaluation: dict[str, Any], role: str) -> float | None:
    return mean_accuracy(of_role(evaluation.get("confusions", {}), role))
