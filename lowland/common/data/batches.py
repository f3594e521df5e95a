"""The labeled/unlabeled loader pair.

A batch is a function of the seed and the step, and an image's views of its position as well. So workers change
nothing, and a resumed run needs no stored position.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.samplers import InfiniteSampler
from lowland.common.data.views.loader import StepViews, ViewLoader
from lowland.common.data.views.operations import to_device


class Batch(NamedTuple):
    """Each list has one tensor of images for each domain. A batch never holds a hidden label.

    The images are this process's share, but the labels and rows are those of the whole batch, as logits are.
    """

    labeled: list[Tensor]
    labels: Tensor
    """Class indices, or, after the refiner, a distribution for each image."""
    weak: list[Tensor]
    strong: list[Tensor]
    unlabeled_rows: Tensor
    """Each unlabeled image's index in the data set, by which a part can remember it."""
    labeled_rows: Tensor | None = None
    second_weak: Sequence[Tensor] = ()
    second_strong: Sequence[Tensor] = ()


@dataclass
class Batches:
    view_loader: ViewLoader
    labeled: Sequence[InfiniteSampler]
    unlabeled: Sequence[InfiniteSampler]
    strong: bool
    twice: bool = False
    strong_labeled: bool = False

    def __post_init__(self) -> None:
        self.preprocessing = self.view_loader.preprocessing
        self.again = [sampler.again() for sampler in self.unlabeled if self.twice]

    @property
    def images_per_step(self) -> int:
        return sum(sampler.size for sampler in (*self.labeled, *self.unlabeled))

    def __getitem__(self, step: int) -> Batch:
        """Returns the step's batch as bytes on the CPU, shaped [N, H, W, C]."""
        return next(self._batches(self.view_loader.views, range(step, step + 1), torch.device("cpu"), workers=0))

    def load(self, steps: range, device: torch.device, workers: int) -> Generator[Batch]:
        """Yields the batches of `steps`, ready for the model."""
        return self._batches(self.view_loader.inputs, steps, device, workers)

    def _batches(
        self, make: Callable[..., Iterator[StepViews]], steps: range, device: torch.device, workers: int
    ) -> Generator[Batch]:
        samplers = [(sampler, self.strong_labeled) for sampler in self.labeled]
        samplers += [(sampler, self.strong) for sampler in (*self.unlabeled, *self.again)]
        for step, views in zip(steps, make(samplers, steps, device, workers), strict=True):
            labeled, rest = views[: len(self.labeled)], views[len(self.labeled) :]
            unlabeled, again = rest[: len(self.unlabeled)], rest[len(self.unlabeled) :]
            rows = _rows(self.labeled, step)
            yield Batch(
                labeled=[each[-1] for each in labeled],
                labels=to_device(self.view_loader.table.labels[rows], device),
                weak=[each[0] for each in unlabeled],
                strong=[each[1] for each in unlabeled if self.strong],
                unlabeled_rows=to_device(_rows(self.unlabeled, step), device),
                labeled_rows=to_device(rows, device),
                second_weak=[each[0] for each in again],
                second_strong=[each[1] for each in again if self.strong],
            )


def _rows(samplers: Sequence[InfiniteSampler], step: int) -> Rows:
    return np.array([row for sampler in samplers for row in sampler.at(step)], dtype=np.int64)
