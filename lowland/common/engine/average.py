"""Averages of a model's weights and BatchNorm statistics over its steps."""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn


class Average(ABC):
    def __init__(self, source: nn.Module) -> None:
        self.source = source
        self.model = deepcopy(source)

    @abstractmethod
    def update(self, step: int) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)


class ModelEma(Average):
    def __init__(self, source: nn.Module, decay: float) -> None:
        super().__init__(source)
        self.decay = decay

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The decay starts low, so that a short run's average is not mostly its random start.
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(moving(self.model), moving(self.source), 1 - decay)


def moving(model: nn.Module) -> list[Tensor]:
    """All that training changes."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [*weights, *(buffer for buffer in model.buffers() if buffer.is_floating_point())]
