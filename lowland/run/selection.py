"""Evaluates a run as it goes, and keeps the model that its validation images select."""

from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lowland.common.methods.kinds import Averaging
from lowland.common.step import Step
from lowland.data.images import Rows
from lowland.heads.linear import logistic_head
from lowland.models.layers import frozen_weights, with_head
from lowland.models.scoring import (
    Answers,
    Inputs,
    accuracy,
    by_class,
    evaluations_of,
    mean_accuracy,
    of_role,
    shared_outputs,
)
from lowland.run.experiment import Experiment
from lowland.utils.messages import warn
from lowland.utils.meter import Metrics


class Outcome(NamedTuple):
    """Which model a run delivers, what that said of the scored images, and how its training went."""

    selection: str
    step: int
    answers: Answers
    flops: int | None = None
    collapsed: bool = False


class Selection:
    def __init__(self, experiment: Experiment, step: Step, inputs: Inputs) -> None:
        self.experiment = experiment
        self.network = step.network
        self.inputs = inputs
        self.distributed = step.network.parallel.distributed
        self.workers = int(step.settings.workers)
        self.evaluates_start = experiment.fits_head and step.settings.evaluate_every is not None
        self.average = step.average
        self.averaging = next(
            (name for name, part in experiment.method.of(Averaging).items() if part.last_step_wins), None
        )
        """The name of the part whose average is the result, whatever the validation accuracy."""
        self.trained: dict[str, Any] = {}
        """The `step`, `weights` and `answers` of the best evaluation after step 0, once there has been one."""
        self.start: dict[str, Any] = {}
        """Those of step 0, where it is evaluated."""

    @property
    def best(self) -> dict[str, Any]:
        """The selected evaluation. A tie goes to the trained model, since few validation images often tie."""
        if self.start and self.trained and len(self.experiment.split.val):
            return max(self.trained, self.start, key=lambda each: _accuracy(each, "val") or 0)
        return self.trained or self.start

    def outcome(self) -> Outcome:
        rule = self.experiment.trainer.selection if len(self.experiment.split.val) else "last"
        if self.averaging and self.average and self.best is not self.start:
            rule = "last" if self.average.why_empty() else self.averaging
        return Outcome(rule, self.best["step"], self.best["answers"])

    def validates_after(self, step: int) -> bool:
        return self.average is not None and self.average.validates_after(step)

    def evaluate(self, step: int) -> Metrics:
        """Scores the model, and selects it unless an earlier one did as well on the validation images."""
        metrics, raw = self.validate_average(step) if step else {}, self._classifier(self.network.model)
        by_kind = {"accuracy": raw}
        if self.average and step:
            by_kind = {"accuracy": self._classifier(self.average.model), "raw_accuracy": raw}
        models, sets = list(by_kind.values()), self.experiment.trainer.scored_sets()
        evaluations = evaluations_of(models, self.experiment.table, self.inputs, sets, self.workers, self.distributed)
        scores = [each.answers for each in evaluations]
        score, to_beat = self.experiment.trainer.validation_accuracy(scores[0]), _accuracy(self.trained, "val")
        if self.averaging or score is None or to_beat is None or score > to_beat:
            frozen = frozen_weights(models[0])
            own = {
                name: each.to("cpu", copy=True) for name, each in models[0].state_dict().items() if name not in frozen
            }
            (self.trained if step else self.start).update(step=step, weights=own | frozen, answers=scores[0])
        if step == self.experiment.settings.steps and self.average and (reason := self.average.why_empty()):
            warn(reason)
        metrics |= {f"held_out_loss/{name}": loss for name, loss in evaluations[0].losses.items()}
        metrics |= by_class(scores[0], len(self.experiment.table.classes))
        return metrics | {
            f"{kind}/{name}": accuracy(answers)
            for kind, by_set in zip(by_kind, scores, strict=True)
            for name, answers in by_set.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self.trained, "start": self.start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the evaluations, once the model has its weights back."""
        self.trained, self.start = state["trained"], state["start"]
        frozen = frozen_weights(self.network.model)
        for weights in (each["weights"] for each in (self.trained, self.start) if each):
            weights.update({name: weight for name, weight in frozen.items() if name in weights})

    def __str__(self) -> str:
        for role in ("val", "test"):
            if (score := _accuracy(self.best, role)) is not None:
                return f"{role} {score:.1%}"
        return ""

    def validate_average(self, step: int) -> Metrics:
        averaging = self.experiment.method.averaging
        if not (self.average and averaging and averaging.needs_validation):
            return {}
        model = self._classifier(self.network.model)
        domains = self.experiment.by_domain(self.experiment.split.val).values()
        loss = fmean(cross_entropy(*self._outputs_and_labels(model, rows)).item() for rows in domains)
        return self.average.observe(loss, step)

    def _classifier(self, model: nn.Module) -> nn.Module:
        """Returns the model to score. A self-supervised one gets a head that is fitted to the labeled images."""
        if self.experiment.objective.uses_labels:
            return model
        encoder = with_head(model, self.network.head, nn.Identity())
        features, labels = self._outputs_and_labels(encoder, self.experiment.split.labeled)
        device, classes = self.network.device, len(self.experiment.table.classes)
        head = logistic_head(features.to(device), labels.to(device), classes)
        return with_head(model, self.network.head, head.to(device))

    def _outputs_and_labels(self, model: nn.Module, rows: Rows) -> tuple[Tensor, Tensor]:
        labels = torch.from_numpy(self.experiment.table.labels[rows])
        return shared_outputs(model, self.inputs, rows, self.workers, self.distributed), labels


def _accuracy(evaluation: dict[str, Any], role: str) -> float | None:
    return mean_accuracy(of_role(evaluation.get("answers", {}), role))
