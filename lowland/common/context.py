"""What a part knows of its run."""

from typing import NamedTuple

import torch
from torch import Tensor


class Counts(NamedTuple):
    classes: int
    labeled: int
    unlabeled: int
    """The images that unlabeled batches are drawn from."""
    rows: int
    """All images of the data, which is what a batch's rows count through."""


class Memory(dict[str, Tensor]):
    """What a part keeps from one step to the next. It starts empty, and is saved with the run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def running_mean(self, name: str, value: Tensor, start: float, momentum: float) -> Tensor:
        """Moves the mean of this name towards `value`."""
        self[name] = momentum * self.get(name, start) + (1 - momentum) * value
        return self[name]

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.update({name: tensor.to(self.device) for name, tensor in state.items()})


class Context(NamedTuple):
    step: int
    seed: int
    """For this part's draws in this step. It is the same in every process."""
    memory: Memory
    counts: Counts
