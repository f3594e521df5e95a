"""What turns the rows of a step into views."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor

from lowland.common.data.catalog import Catalog
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.samplers import InfiniteSampler
from lowland.common.utils.distributed import DistributedContext
from lowland.common.utils.errors import InputError

Samplers: TypeAlias = Sequence[tuple[InfiniteSampler, bool]]
"""Each with whether it needs strong views."""


class ViewLoader(ABC):
    """An image's views are a function of its sampler's seed, the step and its position in the whole batch."""

    def __init__(self, catalog: Catalog, preprocessing: Preprocessing, distributed: DistributedContext) -> None:
        self.catalog = catalog
        self.preprocessing = preprocessing
        self.distributed = DistributedContext(
            distributed.rank, distributed.world_size
        )  # without its process groups, which cannot be sent to a worker

    @abstractmethod
    def views(
        self, samplers: Samplers, steps: range, device: torch.device, workers: int
    ) -> Iterator[list[list[Tensor]]]:
        """For each step and sampler, this process's weak views and then any strong ones, as [N, H, W, C] bytes."""


@contextmanager
def naming_faults(catalog: Catalog, row: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a user's transform may raise anything
        raise InputError(
            f"Cannot make a view of {catalog.name_of(row)}: {str(error).strip():.300}. "
            "Check that the file is still there, and that any data.augment suits it."
        ) from error
