"""What a part knows of its step."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from lowland.common.engine.network import ForwardOptions, Network
from lowland.common.engine.passes import Pass
from lowland.common.utils.meter import Meter
from lowland.common.utils.randomness import seed_for, seeded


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


class Context(NamedTuple):
    """Each part gets its own. The first four fields are enough to test a loss."""

    step: int
    seed: int
    """For this part's draws in this step. It is the same in every process."""
    memory: Memory
    counts: Counts
    module: nn.Module = nn.Module()
    """What the part's `build` returned."""
    scalars: Mapping[str, Tensor] = MappingProxyType({})
    """The numbers from the part's `schedule`, on the device."""
    phase: Hashable = None
    shifts: Shifts = Shifts()
    """The sum of the method's logit adjustments, for the objective."""
    logs: bool = False
    """Whether a line of the log follows this step."""
    meter: Meter = cast(Meter, None)
    """`meter.add(name, value)` logs the mean of a scalar."""
    network: Network = cast(Network, None)

    def seeded(self, purpose: str) -> AbstractContextManager[None]:
        """Within it, torch's draws depend on the run's seed, the step, the part and `purpose` alone."""
        return seeded(seed_for(self.seed, purpose), self.memory.device)

    def forward(self, views: Sequence[Tensor], weights: str = "current") -> Pass:
        """Returns a pass for fixing targets. It moves no statistics, and a step's passes of one size share masks.

        Args:
            views: This process's images.
            weights: "current", or one that `needs_weights` declares, which has no gradient.
        """
        options = ForwardOptions(weights=weights)
        return Pass(self.network, views, seed_for(self.seed, "forward", weights), False, options)
