"""An update rule picks where the loss is evaluated."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowland.common.inconsistency import Probe
from lowland.common.objective import Terms
from lowland.common.passes import Pass
from lowland.common.settings import Part


@dataclass(frozen=True)
class Surface:
    """One batch's loss around the current weights."""

    forward: Pass
    terms: Callable[[Tensor], Terms]

    def at(self, offset: Tensor | None) -> Terms:
        """The loss terms at the weights plus `offset`, for the step's one final backward pass."""
        return self.terms(self.forward.logits if offset is None else self.forward.at(offset))

    def slope(self) -> Tensor:
        """The gradient at the weights."""
        return self.forward.slope(lambda logits: torch.stack(list(self.terms(logits).values())).sum())


class Rule(Part):
    def offset(self, surface: Surface, probe: Probe) -> Tensor:
        """The step follows the gradient at the weights plus this."""
        raise NotImplementedError
