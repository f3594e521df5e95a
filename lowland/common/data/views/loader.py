"""What turns the rows of a step into views."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.samplers import InfiniteSampler
from lowland.common.data.table import ImageTable
from lowland.common.utils.distributed import DistributedContext
from lowland.common.utils.randomness import seed_for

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
