"""Running means that stay on the device until they are logged."""

from typing import Any

import torch
from torch import Tensor

Metrics = dict[str, Any]
"""Numbers by name. A histogram is a list of numbers."""


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sums: dict[str, tuple[Tensor, Tensor | int]] = {}

    def add(self, name: str, total: Tensor, count: Tensor | int = 1) -> None:
        """Adds `count` observations whose sum is `total`."""
        old_total, old_count = self._sums.get(name, (0, 0))
        self._sums[name] = (total.detach() + old_total, count + old_count)

    def read(self) -> Metrics:
        """The mean of everything that was observed since the last reading."""
        sums, self._sums = self._sums, {}
        return {name: (total / count).tolist() for name, (total, count) in sums.items() if count}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._sums)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = {
            name: (total.to(self.device), torch.as_tensor(count, device=self.device))
            for name, (total, count) in state.items()
        }
