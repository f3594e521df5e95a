"""Averages of a model's weights and BatchNorm statistics over its steps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowland.common.engine.network import Network
from lowland.models.layers import copy_model
from lowland.utils.meter import Metrics


class Average(ABC):
    """Follows `source`. Its `model` is what is evaluated and saved."""

    def __init__(self, source: nn.Module) -> None:
        self.source = source
        self.model = copy_model(source)
        self._shares: list[Tensor] = []

    def begin(self) -> None:
        """Runs before the first step, once any head has been fitted."""
        return

    @abstractmethod
    def update(self, scalars: Mapping[str, Tensor]) -> None:
        """Takes in the weights of `source`, in place. Runs after each update, with what its part's `schedule` gave."""

    def see(self, views: Sequence[Tensor], network: Network, seed: int) -> None:
        """Gets the labeled images after each `update`, for BatchNorm statistics of its own. `network` runs `source`."""
        return

    def averaged(self, model: nn.Module) -> list[Tensor]:
        """Returns the tensors that `move` moves."""
        return moving(model)

    @torch.no_grad()
    def move(self, share: Tensor) -> None:
        """Moves `model` this share of the way to `source`."""
        own = self.averaged(self.model)
        if not self._shares:
            # One kernel serves all tensors only if each has a share of its own shape, so all are views of one buffer.
            largest = {tensor.dtype: tensor for tensor in sorted(own, key=Tensor.numel)}
            self._buffers = {dtype: tensor.new_empty(tensor.numel()) for dtype, tensor in largest.items()}
            self._shares = [self._buffers[each.dtype].as_strided(each.shape, each.stride()) for each in own]
        for buffer in self._buffers.values():
            buffer.copy_(share)
        torch._foreach_lerp_(own, self.averaged(self.source), self._shares)

    def validates_after(self, done: int) -> bool:
        """Returns whether `observe` is due after this many steps, besides at each evaluation."""
        return False

    def observe(self, loss: float, done: int) -> Metrics:
        """Takes the validation loss after `done` steps, and returns what to log, if its part `needs_validation`."""
        return {}

    def why_empty(self) -> str | None:
        """Returns a warning while `model` is no average, and holds the latest weights."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps. A subclass with more state extends this and `load_state_dict`."""
        return self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)


class ModelEma(Average):
    @staticmethod
    def share_at(step: int, decay: float) -> float:
        # The decay starts low, so that a short run's average is not mostly its random start.
        return 1 - min(decay, (1 + step) / (10 + step))

    def update(self, scalars: Mapping[str, Tensor]) -> None:
        self.move(scalars["share"])


def moving(model: nn.Module) -> list[Tensor]:
    """Returns the weights and statistics that training changes."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [*weights, *(buffer for buffer in model.buffers() if buffer.is_floating_point())]
