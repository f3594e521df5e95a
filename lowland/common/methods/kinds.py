"""An update rule picks where the gradient of the loss is taken."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from lowland.common.context import Context, Counts, Memory
from lowland.common.engine.network import Network
from lowland.common.engine.optimizer import Optimizer, OptimizerSettings, TorchOptimizer
from lowland.common.engine.passes import Pass
from lowland.common.methods.inconsistency import PerturbationSearch
from lowland.common.objective import Terms
from lowland.common.settings import Part


class LossClosure:
    """One batch's loss around the current weights."""

    def __init__(
        self, forward: Pass, terms: Callable[[Tensor], Terms], search: PerturbationSearch, batch_size: int
    ) -> None:
        self.forward = forward
        self.network = forward.network
        self.search = search
        self.batch_size = batch_size
        self._terms = terms
        self.last_terms: Terms = {}
        """The loss terms where the last gradient was taken."""

    def loss(self, logits: Tensor) -> Tensor:
        terms = self._terms(logits)
        self.last_terms = {name: term.detach() for name, term in terms.items()}
        return total(terms)

    def gradient(self, perturbation: Tensor | None = None) -> Tensor:
        """At the weights plus `perturbation`."""
        return self.network.gradient(
            self.loss(self.forward.logits if perturbation is None else self.forward.at(perturbation))
        )

    def ascent_grad(self) -> Tensor:
        """The gradient at the weights, shaped as a perturbation."""
        return self.forward.ascent_grad(self.loss)


def total(terms: Terms) -> Tensor:
    return torch.stack(list(terms.values())).sum()


class Rule(Part):
    takes_all_labeled: ClassVar[bool] = False
    """Whether each of its batches holds every labeled image."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        """What the step follows in place of `surface.gradient()`."""
        raise NotImplementedError

    def optimizer(self, network: Network, settings: OptimizerSettings, steps: int, memory: Memory) -> Optimizer:
        return TorchOptimizer(network, settings, steps)

    def noise_variance(self, counts: Counts, memory: Memory) -> Tensor | float:
        """Of each weight's random perturbation, over the number of draws. It lowers the edge of stability."""
        return 0.0
