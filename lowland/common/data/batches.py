"""The labeled/unlabeled loader pair: which images a step draws, and what turns them into a batch.

A batch is a function of the seed and the step, and an image's views of its position as well. So workers change
nothing, and a resumed run needs no stored position.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowland.common.data.operations import to_device
from lowland.data.images import Rows
from lowland.data.preprocessing import Preprocessing
from lowland.data.table import ImageTable
from lowland.utils.distributed import DistributedContext
from lowland.utils.randomness import seed_for


class InfiniteSampler:
    """An endless run through `rows`, shuffled afresh on each lap, `size` at a time."""

    def __init__(self, rows: Rows, size: int, seed: int) -> None:
        self.rows = rows
        self.size = size
        self.seed = seed
        self.view_seed = seed
        self._lap, self._order = -1, rows

    def at(self, step: int) -> Rows:
        laps, places = np.divmod(np.arange(step * self.size, (step + 1) * self.size), len(self.rows))
        return np.concatenate([self._shuffled(lap)[places[laps == lap]] for lap in np.unique(laps)])

    def again(self) -> "InfiniteSampler":
        """The same rows at each step, for other views of them."""
        other = copy(self)
        other.view_seed = seed_for(self.view_seed, "again")
        return other

    def _shuffled(self, lap: int) -> Rows:
        if lap != self._lap:
            self._lap, self._order = lap, np.random.default_rng(seed_for(self.seed, "lap", lap)).permutation(self.rows)
        return self._order


class FullBatchSampler(InfiniteSampler):
    """All of `rows` at every step, in their order."""

    def __init__(self, rows: Rows, seed: int) -> None:
        super().__init__(rows, len(rows), seed)

    def at(self, step: int) -> Rows:
        return self.rows


def oversample(rows: Rows, labels: Rows) -> Rows:
    """`rows`, with those of each class repeated until it is as common as the commonest."""
    classes, counts = np.unique(labels[rows], return_counts=True)
    return np.concatenate([np.resize(rows[labels[rows] == label], counts.max()) for label in classes])


Samplers: TypeAlias = Sequence[tuple[InfiniteSampler, bool]]
"""Each with whether it needs strong views."""
StepViews: TypeAlias = list[list[Tensor]]
"""For each sampler, this process's weak views and then any strong ones."""


@dataclass
class ViewLoader(ABC):
    """Makes an image's views from nothing but its sampler's seed, the step and its position in the whole batch."""

    table: ImageTable
    preprocessing: Preprocessing
    distributed: DistributedContext

    def __post_init__(self) -> None:
        # Without its process groups, which cannot be sent to a worker.
        self.distributed = DistributedContext(self.distributed.rank, self.distributed.world_size)

    def rows(self, sampler: InfiniteSampler, step: int) -> Rows:
        """Returns this process's share of the rows that the sampler draws in this step."""
        return sampler.at(step)[self.distributed.shard(sampler.size)]

    def draws(self, sampler: InfiniteSampler, step: int, numbers: int) -> NDArray[np.float64]:
        """Returns so many uniform numbers for each of those rows."""
        generator = np.random.default_rng(seed_for(sampler.view_seed, "views", step))
        return generator.random((sampler.size, numbers))[self.distributed.shard(sampler.size)]

    @abstractmethod
    def views(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        """Yields each step's views, as [N, H, W, C] bytes."""

    def inputs(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        """Yields the views as the model takes them."""
        for of_step in self.views(samplers, steps, device, workers):
            yield [[self.preprocessing.inputs(pixels, device) for pixels in views] for views in of_step]


class Batch(NamedTuple):
    """Each list has one tensor of images for each domain. A batch never holds a hidden label.

    The images are this process's share, but the labels and rows are those of the whole batch, as logits are.
    """

    labeled: list[Tensor]
    labels: Tensor
    """Class indices, or, from a refiner or a teacher, a distribution for each image."""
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
    labels: np.ndarray
    """For each row of the table, its class or, for a student, its teacher's probabilities."""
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
            labels = self.labels[rows]
            yield Batch(
                labeled=[each[-1] for each in labeled],
                labels=to_device(labels if labels.ndim == 1 else labels.astype(np.float32), device),
                weak=[each[0] for each in unlabeled],
                strong=[each[1] for each in unlabeled if self.strong],
                unlabeled_rows=to_device(_rows(self.unlabeled, step), device),
                labeled_rows=to_device(rows, device),
                second_weak=[each[0] for each in again],
                second_strong=[each[1] for each in again if self.strong],
            )


def _rows(samplers: Sequence[InfiniteSampler], step: int) -> Rows:
    return np.array([row for sampler in samplers for row in sampler.at(step)], dtype=np.int64)
