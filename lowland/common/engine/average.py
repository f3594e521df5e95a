"""Averages of a model's weights and BatchNorm statistics over its steps."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from lowland.common.models.freezing import copy_model
from lowland.common.utils.meter import Metrics


class Average(ABC):
    """Follows `source`. Its `model` is what is evaluated and saved."""

    def __init__(self, source: nn.Module) -> None:
        self.source = source
        self.model = copy_model(source)

    @abstractmethod
    def update(self, step: int) -> None:
        """Takes in the weights of `source`. Runs after each step of the optimizer, counted from 0."""

    def validates_after(self, done: int) -> bool:
        """Returns whether `observe` is due after this many steps, besides at each evaluation."""
        return False

    def observe(self, loss: float) -> Metrics:
        """Takes the validation loss of `source`, and returns what to log. Runs where its part `needs_validation`."""
        return {}

    def why_empty(self) -> str | None:
        """Returns a warning while `model` is no average, and holds the latest weights."""
        return None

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
