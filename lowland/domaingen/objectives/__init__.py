"""Objectives that compare the source domains, and what they share."""

from itertools import combinations
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.context import Context
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, Terms
from lowland.common.settings import Power

if TYPE_CHECKING:
    from lowland.common.methods.method import Method
    from lowland.common.run_settings import RunSettings


class DomainObjective(Objective):
    compares_domains = True
    fewest_images: ClassVar[int] = 1
    """From each domain, in a step."""

    def objection(self, method: "Method", settings: "RunSettings") -> str | None:
        if settings.task != "domaingen":
            return (
                f"method={settings.method} compares domains, and task={settings.task} has none. Use a domaingen recipe."
            )
        if settings.batch_size < self.fewest_images:
            return f"method={settings.method} needs a batch_size of at least {self.fewest_images}."
        return None


def by_domain(rows: Tensor, batch: Batch) -> Tensor:
    """Shaped [domain, image, ...], from a row for each labeled image."""
    return rows.unflatten(0, (len(batch.labeled), -1))


def domain_losses(logits: Tensor, batch: Batch) -> Tensor:
    return by_domain(cross_entropy(logits, batch.labels, reduction="none"), batch).mean(1)


class FeatureMatching(DomainObjective):
    """Adds the mean, over pairs of domains, of a distance between their features."""

    needs_features = True

    weight: Annotated[NonNegativeFloat, Power(10, -1, 1)] = 1.0
    """The weight of the penalty."""

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        raise NotImplementedError

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        def terms(outputs: Tensor) -> Terms:
            logits, features = outputs.tensor_split([context.counts.classes], dim=1)
            distances = [self.distance(*pair) for pair in combinations(by_domain(features, batch), 2)]
            return {
                "labeled": cross_entropy(logits, batch.labels),
                "penalty": self.weight * torch.stack(distances).mean(),
            }

        return Goal(batch.labeled, terms)


class AnnealedPenalty(DomainObjective):
    """Adds a penalty whose weight jumps from 1, once the model has begun to fit."""

    weight: NonNegativeFloat
    from_step: Annotated[NonNegativeInt, Power(10, 0, 4)] = 500
    """The step at which the weight jumps from 1, and the optimizer starts afresh."""

    def penalty(self, logits: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        weight = self.weight if context.step >= self.from_step else 1

        def terms(logits: Tensor) -> Terms:
            return {"labeled": cross_entropy(logits, batch.labels), "penalty": weight * self.penalty(logits, batch)}

        return Goal(batch.labeled, terms, restarts_optimizer=context.step == self.from_step)
