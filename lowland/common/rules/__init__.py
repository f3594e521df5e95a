"""An update rule picks where the gradient of the loss is taken."""

from collections.abc import Callable

import torch
from torch import Tensor

from lowland.common.inconsistency import Probe
from lowland.common.objective import Terms
from lowland.common.passes import Pass
from lowland.common.settings import Part


class Surface:
    """One batch's loss around the current weights."""

    def __init__(self, forward: Pass, terms: Callable[[Tensor], Terms]) -> None:
        self.forward = forward
        self._terms = terms
        self.seen: Terms = {}
        """The loss terms where the last gradient was taken."""

    def gradient(self, offset: Tensor | None = None, plus: Tensor | float = 0) -> Tensor:
        """At the weights plus `offset`. `plus` is a further loss, which shares the backward pass."""
        terms = self._terms(self.forward.logits if offset is None else self.forward.at(offset))
        self.seen = {name: term.detach() for name, term in terms.items()}
        return self.forward.network.gradient(total(terms) + plus)

    def slope(self) -> Tensor:
        """The gradient at the weights, shaped as an offset."""
        return self.forward.slope(lambda logits: total(self._terms(logits)))


def total(terms: Terms) -> Tensor:
    return torch.stack(list(terms.values())).sum()


class Rule(Part):
    def gradient(self, surface: Surface, probe: Probe) -> Tensor:
        """What the step follows in place of `surface.gradient()`."""
        raise NotImplementedError
