"""Running means that stay on the device until they are logged."""

from typing import Any

import torch
from torch import Tensor

Metrics = dict[str, Any]
"""Numbers by name. A list has a number for each class, or None for a class that lacks one."""


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sums: dict[str, tuple[Tensor, Tensor]] = {}  # written in place, for a captured step

    @torch.no_grad()
    def add(self, name: str, total: Tensor | float, count: Tensor | int = 1) -> None:
        """Adds `count` observations whose sum is `total`."""
        if not isinstance(total, Tensor):
            total = torch.full((), total, device=self.device)
        if name not in self._sums:
            zeros = torch.zeros_like(total, dtype=torch.promote_types(total.dtype, torch.float32), device=self.device)
            self._sums[name] = zeros, zeros.new_zeros(())
        self._sums[name][0].add_(total)
        self._sums[name][1].add_(count)

    def means(self) -> dict[str, Tensor]:
        """Returns the means so far, on the device."""
        return {name: total / count for name, (total, count) in self._sums.items()}

    def read(self) -> Metrics:
        """The mean of everything that was observed since the last reading."""
        means = {name: (total / count).tolist() for name, (total, count) in self._sums.items() if count}
        for total, count in self._sums.values():
            total.zero_()
            count.zero_()
        return means

    def state_dict(self) -> dict[str, Any]:
        return dict(self._sums)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = {name: (total.to(self.device), count.to(self.device)) for name, (total, count) in state.items()}
