"""Self-supervised contrastive regularization (Kim et al., arXiv 2104.09841).

Its projector trains, unlike DomainBed's.
"""

from random import Random

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.network import Network
from lowland.common.engine.passes import Pass
from lowland.common.objective import AuxiliaryLoss, Goal, Terms, classes_of
from lowland.domaingen.objectives import DomainPart

FEATURE_WEIGHT = 0.3


class SelfReg(DomainPart, AuxiliaryLoss):
    """Draws each image's logits and features towards those of others of its class, and of blends of them."""

    static = True
    compares_domains = False
    needs_features = True
    fewest_images = 2

    def build(self, network: Network, counts: Counts) -> tuple[nn.Module, float]:
        width = network.features
        hidden = min(2 * width, max(width, 2048))
        sizes = (width, hidden), (hidden, hidden), (hidden, width)
        layers = [layer for size in sizes for layer in (nn.Linear(*size), nn.BatchNorm1d(size[1]), nn.ReLU())]
        return nn.Sequential(*layers[:-1]), 1.0

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"share": Random(seed).betavariate(0.5, 0.5)}, None

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        share = context.scalars["share"]
        with context.seeded("partners"):
            first, second = (shuffled_within(classes_of(batch.labels)) for _ in range(2))

        def terms(outputs: Tensor) -> Terms:
            logits, features = outputs.tensor_split([context.counts.classes], dim=1)
            projected = context.module(features)

            def distance(of_first: Tensor | float) -> Tensor:
                other_logits = logits[second].lerp(logits[first], of_first)
                other_features = projected[second].lerp(projected[first], of_first)
                return mse_loss(logits, other_logits) + FEATURE_WEIGHT * mse_loss(features, other_features)

            scale = cross_entropy(logits.detach(), batch.labels).clamp(max=1)
            return {"penalty": scale * distance(share).lerp(distance(1.0), share)}

        return Goal(batch.labeled, terms)


def shuffled_within(classes: Tensor) -> Tensor:
    """A random permutation that takes each image to one of its class."""
    shuffled = torch.rand(len(classes), device=classes.device).argsort()
    by_class = shuffled[classes[shuffled].argsort(stable=True)]
    return torch.empty_like(by_class).scatter_(0, classes.argsort(stable=True), by_class)
