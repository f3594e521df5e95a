"""What turns the rows of a step into views."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor

from lowland.common.data.catalog import Catalog
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.samplers import Stream
from lowland.common.utils.distributed import Team
from lowland.common.utils.errors import InputError

Streams: TypeAlias = Sequence[tuple[Stream, bool]]
"""Each with whether it needs strong views."""


class Viewer(ABC):
    """An image's views are a function of its stream's seed, the step and its position in the whole batch."""

    def __init__(self, catalog: Catalog, preprocessing: Preprocessing, team: Team) -> None:
        self.catalog = catalog
        self.preprocessing = preprocessing
        self.team = Team(team.rank, team.size)  # without its process groups, which cannot be sent to a worker

    @abstractmethod
    def views(self, streams: Streams, steps: range, device: torch.device, workers: int) -> Iterator[list[list[Tensor]]]:
        """For each step and stream, this process's weak views and then any strong ones, as [N, H, W, C] bytes."""


@contextmanager
def naming_faults(catalog: Catalog, row: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a user's transform may raise anything
        raise InputError(
            f"Cannot make a view of {catalog.name_of(row)}: {str(error).strip():.300}. "
            "Check that the file is still there, and that any data.augment suits it."
        ) from error
