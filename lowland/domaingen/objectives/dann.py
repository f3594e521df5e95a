"""Domain-adversarial training (Ganin et al., arXiv 1505.07818).

The model and the discriminator step at once, by the recipe's optimizer, so that they combine with any rule. DomainBed
alternates two Adams with betas (0.5, 0.9). It also searches over the first beta, a gradient penalty, and the
discriminator's steps, dropout and decay.
"""

import math
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.network import Network
from lowland.common.engine.passes import Pass
from lowland.common.objective import AuxiliaryLoss, Goal, Terms, distributions
from lowland.common.settings import OneOf, Power
from lowland.domaingen.objectives import DomainPart, target_views


class Dann(DomainPart, AuxiliaryLoss):
    """Trains a discriminator to tell the domains apart by their features, and the features to defeat it."""

    static = True
    needs_features = True
    adapts = True

    weight: Annotated[NonNegativeFloat, Power(10, -2, 2)] = 1.0
    """The factor λ of the reversed gradient. Under `data.adapt` it rises to this from 0."""
    width: Annotated[PositiveInt, Power(2, 6, 10)] = 256
    """The width of the discriminator's hidden layers."""
    depth: Annotated[int, Field(ge=1), OneOf((3, 4, 5))] = 3
    """The number of the discriminator's linear layers."""

    def build(self, network: Network, counts: Counts) -> tuple[nn.Module, float]:
        sizes = [network.features, *[self.width] * (self.depth - 1), 2 if counts.targets else counts.domains]
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1]), 1.0

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"reversal": self.weight * (math.tanh(5 * step / counts.steps) if counts.targets else 1)}, None

    def domain_loss(self, module: nn.Module, features: Tensor, classes: Tensor, domains: Tensor) -> Tensor:
        """Returns the discriminator's loss. `classes` has a distribution for each image."""
        return cross_entropy(module(features), domains)

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        labeled, targets = len(batch.labels), target_views(batch, context)
        labels = distributions(batch.labels, context)
        domains = torch.arange(labeled, device=labels.device) // (labeled // len(batch.labeled))

        def terms(outputs: Tensor) -> Terms:
            logits, features = outputs.tensor_split([context.counts.classes], dim=1)
            features = features.detach() - context.scalars["reversal"] * (features - features.detach())
            if not targets:
                return {"domain": self.domain_loss(context.module, features, labels, domains)}
            guesses = logits[labeled:].detach().softmax(1)
            source = self.domain_loss(context.module, features[:labeled], labels, torch.zeros_like(domains))
            target = self.domain_loss(context.module, features[labeled:], guesses, domains.new_ones(len(guesses)))
            return {"domain": (source + target) / 2}

        return Goal(batch.labeled + targets, terms)
