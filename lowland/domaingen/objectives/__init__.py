"""Losses that compare the source domains, and what they share."""

from itertools import combinations
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import AuxiliaryLoss, Goal, Objective, Terms
from lowland.common.part import LatePart, Method, Part
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Power

PUBLISHED_STEPS = 5000


class ByLength(NamedTuple):
    """The `auto` of a key whose published value suits a model that has fitted, and wrecks a short run."""

    key: str
    short: float
    """Chosen on validation images of the turned digits, in runs of 200 steps."""
    published: float

    def at(self, steps: int) -> float:
        """Moves geometrically from `short` to `published`, and rounds to two digits."""
        return float(f"{self.short * (self.published / self.short) ** min(1, steps / PUBLISHED_STEPS):.2g}")


class DomainPart(Part):
    compares_domains = True
    fewest_images: ClassVar[int] = 1
    """From each domain, in a step."""
    by_length: ClassVar[ByLength | None] = None

    def resolve_auto(self, settings: RunSettings) -> Self:
        part, scale = super().resolve_auto(settings), self.by_length
        if scale and getattr(part, scale.key) == "auto":
            return part.model_copy(update={scale.key: scale.at(settings.steps)})
        return part

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if settings.batch_size < self.fewest_images:
            return f"method={settings.method} needs a batch_size of at least {self.fewest_images}."
        return super().objection(method, settings)


class DomainObjective(DomainPart, Objective):
    """Takes the place of the cross-entropy."""


def by_domain(rows: Tensor, batch: Batch) -> Tensor:
    """Reshapes a row for each labeled image to [domain, image, ...]."""
    return rows.unflatten(0, (len(batch.labeled), -1))


def domain_losses(logits: Tensor, batch: Batch) -> Tensor:
    return by_domain(cross_entropy(logits, batch.labels, reduction="none"), batch).mean(1)


def target_views(batch: Batch, context: Context) -> list[Tensor]:
    """The weak views of each held-out domain, which there are only under `data.adapt`."""
    return [batch.weak[index] for index in context.counts.targets]


class FeatureMatching(DomainPart, AuxiliaryLoss):
    """Adds the mean, over pairs of domains, of a distance between their features."""

    needs_features = True
    adapts = True

    weight: Annotated[NonNegativeFloat, Power(10, -1, 1)] = 1.0
    """The weight of the penalty."""

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """Returns a scalar, from the features [N, F] of two domains. It may run several times a step."""
        raise NotImplementedError

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        labeled, targets = len(batch.labels), target_views(batch, context)

        def terms(outputs: Tensor) -> Terms:
            features = outputs[:, context.counts.classes :]
            domains = list(by_domain(features[:labeled], batch))
            if targets:
                domains += features[labeled:].chunk(len(targets))
            distances = [self.distance(*pair) for pair in combinations(domains, 2)]
            return {"penalty": self.weight * torch.stack(distances).mean()}

        return Goal(batch.labeled + targets, terms)


class AnnealedPenalty(DomainPart, LatePart, AuxiliaryLoss):
    """Adds a penalty whose weight jumps from 1, once the model has begun to fit."""

    published_step = 500
    share_of_run = 0.1

    weight: Literal["auto"] | NonNegativeFloat
    from_step: Annotated[Literal["auto"] | NonNegativeInt, Power(10, 0, 4)] = "auto"
    """The step at which the weight jumps from 1, and the optimizer starts afresh.
    `auto` is 500, or a tenth of the run if that is sooner."""

    def penalty(self, logits: Tensor, batch: Batch) -> Tensor:
        """Returns a scalar, from the logits [L, C] of the labeled images. It may run several times a step."""
        raise NotImplementedError

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"weight": float(self.weight) if step >= self.first_step else 1}, step == self.first_step

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        def terms(logits: Tensor) -> Terms:
            return {"penalty": context.scalars["weight"] * self.penalty(logits, batch)}

        return Goal(batch.labeled, terms, restarts_optimizer=bool(context.phase))
