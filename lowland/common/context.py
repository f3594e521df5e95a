"""What a part knows of its step."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lowland.common.engine.network import ForwardOptions, Network
from lowland.common.engine.passes import Pass
from lowland.utils.messages import InputError
from lowland.utils.meter import Meter
from lowland.utils.randomness import seed_for, seeded

Scheduled = tuple[Mapping[str, float | Sequence[float]], Hashable]


class Counts(NamedTuple):
    classes: int
    labeled: int
    unlabeled: int
    """The images that unlabeled batches are drawn from."""
    rows: int
    """All images of the data, which is what a batch's rows count through."""
    domains: int = 1
    """The source domains, each of which has a tensor in `batch.labeled`."""
    steps: int = 1
    by_class: tuple[int, ...] = ()
    """The labeled images of each class."""
    logs_after: Callable[[int], bool] = lambda done: False
    """Whether a line of the log follows so many steps."""
    labeled_rows: Tensor = torch.empty(0, dtype=torch.long)
    """The rows of all labeled images, in rising order, on the device."""
    labels: Tensor = torch.empty(0, dtype=torch.long)
    """The class of each of `labeled_rows`."""
    targets: tuple[int, ...] = ()
    """Under `data.adapt`, which tensors of `batch.weak` are of a held-out domain."""


class Memory(dict[str, Tensor]):
    """What a part keeps from one step to the next. It starts empty, and is saved with the run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._kept: dict[str, Tensor] = {}

    def running_mean(self, name: str, value: Tensor, start: float | Tensor, momentum: float) -> Tensor:
        """Moves the mean of this name towards `value`."""
        self[name] = momentum * self.get(name, start) + (1 - momentum) * value
        return self[name]

    @torch.no_grad()
    def keep_addresses(self) -> None:
        """Ends a static part's step: what it has assigned is copied into the old tensors, which a graph reads."""
        written = {name: value for name, value in self.items() if value is not self._kept.get(name)}
        if odd := [name for name, value in written.items() if not isinstance(value, Tensor)]:
            raise InputError(f"A static part's memory['{odd[0]}'] must be a tensor.")
        storages = {tensor.untyped_storage().data_ptr() for tensor in self._kept.values()}
        for name, value in written.items():  # before any is overwritten
            if name not in self._kept or value.untyped_storage().data_ptr() in storages:
                written[name] = value.clone()
        for name, value in written.items():
            if (kept := self._kept.setdefault(name, value)).shape != value.shape or kept.dtype != value.dtype:
                raise InputError(f"A static part's memory['{name}'] must keep its shape and its type.")
            self[name] = kept if kept is value else kept.copy_(value)

    def discard_writes(self) -> None:
        """Restores the memory to what it was before an interrupted step."""
        self.clear()
        self.update(self._kept)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.update(tree_map_only(Tensor, lambda tensor: tensor.to(self.device), state))


class Shifts(NamedTuple):
    """What is added to the logits of each kind of view, each [C]."""

    labeled: Tensor | None = None
    weak: Tensor | None = None
    """Before pseudo-labels are taken."""
    strong: Tensor | None = None

    def plus(self, other: "Shifts") -> "Shifts":
        return Shifts(*(b if a is None else shifted(a, b) for a, b in zip(self, other, strict=True)))


def shifted(logits: Tensor, shift: Tensor | None) -> Tensor:
    return logits if shift is None else logits + shift


class Context:
    """What one part knows of the step. The first four arguments are enough to test a loss."""

    module: nn.Module
    """What the part's `build` returned."""
    scalars: Mapping[str, Tensor] = MappingProxyType({})
    """The numbers from the part's `schedule`, on the device."""
    phase: Hashable = None
    lr: Tensor
    """The step's learning rate, on the device."""
    peak_lr: float
    shifts: Shifts = Shifts()
    """The sum of the method's logit adjustments."""
    meter: Meter
    """`meter.add(name, value)` logs the mean of a scalar."""
    network: Network
    objective_uses_unlabeled = False
    static = False

    def __init__(self, step: int, seed: int, memory: Memory, counts: Counts, **others: Any) -> None:
        self._step = step
        self._seed = seed
        self.memory = memory
        self.counts = counts
        self.meter = Meter(memory.device)
        vars(self).update(others)

    @property
    def step(self) -> int:
        return self._on_host("step", self._step)

    @property
    def seed(self) -> int:
        """The seed for this part's draws in this step. It is the same in every process."""
        return self._on_host("seed", self._seed)

    def seed_for(self, *purpose: int | str) -> int:
        """A seed for a pass or for `seeded`, which a replay follows. A static part must not draw from it itself."""
        return seed_for(self._seed, *purpose) if purpose else self._seed

    def seeded(self, purpose: str) -> AbstractContextManager[None]:
        """Within it, torch's draws depend on the run's seed, the step, the part and `purpose` alone."""
        return seeded(self.seed_for(purpose), self.memory.device)

    def randn_like(self, view: Tensor, purpose: str) -> Tensor:
        """Returns normal noise for this process's images, which is its share of one draw for the whole batch."""
        distributed = self.network.parallel.distributed
        with self.seeded(purpose):
            return view.new_empty(distributed.world_size, *view.shape).normal_()[distributed.rank]

    def forward(self, views: Sequence[Tensor], weights: str = "current", in_fp32: bool = False) -> Pass:
        """Returns a pass for fixing targets. It moves no statistics, and a step's passes of one size share masks.

        Args:
            views: This process's images.
            weights: "current", or one that `needs_weights` declares, which has no gradient.
            in_fp32: Whatever the run's precision, for differences that half precision would lose.
        """
        options = ForwardOptions(in_fp32, weights=weights)
        return Pass(self.network, views, self.seed_for("forward", weights), False, options)

    def _on_host(self, name: str, value: int) -> int:
        if self.static:
            raise InputError(
                f"A static part reads context.{name}, which a replay would not update. Take what depends on it from "
                "`schedule` or `context.seeded`, or drop static = True."
            )
        return value
