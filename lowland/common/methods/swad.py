"""Dense weight averaging over the valley of the validation loss (Cha et al., arXiv 2102.08604).

The window opens at the first validation whose loss is no higher than that of the next two. A loss is too high if it
exceeds `tolerance` times the mean of those three. After `closes_after` such losses in a row, the window closes at the
validation before them. The authors' code opens it up to three validations earlier, which takes more copies of the
weights.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import Annotated, Any, Literal, Self, TypedDict

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from lowland.common.engine.average import Average, moving
from lowland.common.methods.kinds import Averaging
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Uniform
from lowland.utils.meter import Metrics

PLAIN_STATE = ("observed", "limit", "closed", "starts", "segments")


class Swad(Averaging):
    """Averages the weights of every step while the validation loss stays low. It takes the place of `ema`."""

    static = True
    needs_validation = True

    constant_rate: bool = True
    """Whether `optimizer.schedule` becomes `constant`. Under a falling rate, the window seldom opens."""
    every: Literal["auto"] | PositiveInt | None = "auto"
    """Steps between validations, which take only the loss. Each evaluation is a validation too. `auto` is 100, or a
    twentieth of the run if that is less."""
    opens_after: PositiveInt = 3
    """The window opens at the first validation whose loss is the lowest of this many from it on."""
    closes_after: PositiveInt = 6
    """The window closes after this many validations in a row with too high a loss. Their steps are left out."""
    tolerance: Annotated[float, Field(ge=1), Uniform(1.1, 1.5)] = 1.3
    """A loss is too high if it exceeds this factor times the mean of the losses that opened the window."""

    def resolve_auto(self, settings: RunSettings) -> Self:
        every = max(1, min(100, settings.steps // 20))
        return self.model_copy(update={"every": every}) if self.every == "auto" else self

    @property
    def needs_constant_rate(self) -> bool:
        return self.constant_rate

    def start(self, model: nn.Module) -> "SwadAverage":
        return SwadAverage(model, self)


class Segment(TypedDict):
    """Steps that end with a validation, and the sum of their weights."""

    first: int
    last: int
    loss: float
    total: Tensor


class SwadAverage(Average):
    """After each `observe`, `model` is the window's mean so far, or the latest weights until it has opened."""

    def __init__(self, source: nn.Module, settings: Swad) -> None:
        super().__init__(source)
        self.settings = settings
        self.observed = 0
        self.limit: float | None = None
        self.closed = False
        self.starts: list[Segment] = []
        """The validations at which the window may yet open, each as a segment of one step."""
        self.segments: list[Segment] = []
        """Once it is open, the steps that are surely in it, and then those whose loss was too high."""
        self.sums = [torch.zeros_like(tensor) for tensor in moving(source)]

    @property
    def steps(self) -> range:
        return range(0) if self.limit is None else range(self.segments[0]["first"], self.segments[-1]["last"] + 1)

    @torch.no_grad()
    def update(self, scalars: Mapping[str, Tensor]) -> None:
        torch._foreach_add_(self.sums, moving(self.source))

    def validates_after(self, done: int) -> bool:
        return isinstance(self.settings.every, int) and done % self.settings.every == 0

    def observe(self, loss: float, done: int) -> Metrics:
        if not self.closed:
            self._end_segment(loss, done)
        return {"swad/validation_loss": loss, "swad/steps_averaged": len(self.steps)}

    def why_empty(self) -> str | None:
        if self.steps:
            return None
        return (
            "swad's window never opened, so the last weights stand in for its average. The validation loss must stop "
            f"falling for {self.settings.opens_after} validations: train for longer, or set a smaller swad.every."
        )

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in (*PLAIN_STATE, "sums")} | {"model": super().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state["model"])
        torch._foreach_copy_(self.sums, state["sums"])
        vars(self).update({key: state[key] for key in PLAIN_STATE})

    @torch.no_grad()
    def _end_segment(self, loss: float, done: int) -> None:
        self.segments.append(Segment(first=self.observed + 1, last=done, loss=loss, total=_flat(self.sums)))
        self.observed, mean = done, _flat(moving(self.source))
        torch._foreach_zero_(self.sums)
        if self.limit is None:
            self._open(Segment(first=done, last=done, loss=loss, total=mean))
        if self.limit is not None:
            self._settle(self.limit)
            mean = _joined(self.segments)["total"] / len(self.steps)
        tensors = moving(self.model)
        for tensor, piece in zip(tensors, mean.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.shape))

    def _open(self, latest: Segment) -> None:
        count = self.settings.opens_after
        self.starts, self.segments = [*self.starts, latest][-count:], self.segments[-count:]
        losses = [start["loss"] for start in self.starts]
        if len(losses) == count and losses[0] == min(losses):
            self.limit = self.settings.tolerance * fmean(losses)
            self.segments[0], self.starts = self.starts[0], []

    def _settle(self, limit: float) -> None:
        sure = 1 + max((index for index, each in enumerate(self.segments) if each["loss"] <= limit), default=0)
        doubtful = self.segments[sure:]
        self.closed = len(doubtful) >= self.settings.closes_after
        self.segments = [_joined(self.segments[:sure]), *([] if self.closed else doubtful)]


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).cpu()


def _joined(segments: list[Segment]) -> Segment:
    first, *rest = segments
    total = sum((each["total"] for each in rest), first["total"])
    return Segment(first=first["first"], last=segments[-1]["last"], loss=segments[-1]["loss"], total=total)
