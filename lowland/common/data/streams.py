"""Which images a step draws, and what makes views of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.catalog import Catalog
from lowland.common.data.images import Rows
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.errors import InputError
from lowland.common.randomness import seed_for
from lowland.common.team import Team


class Stream:
    """An endless run through `rows`, shuffled afresh on each lap, `size` at a time."""

    def __init__(self, rows: Rows, size: int, seed: int) -> None:
        self.rows = rows
        self.size = size
        self.seed = seed
        self._lap, self._order = -1, rows

    def at(self, step: int) -> Rows:
        laps, places = np.divmod(np.arange(step * self.size, (step + 1) * self.size), len(self.rows))
        return np.concatenate([self._shuffled(lap)[places[laps == lap]] for lap in np.unique(laps)])

    def _shuffled(self, lap: int) -> Rows:
        if lap != self._lap:
            self._lap, self._order = lap, np.random.default_rng(seed_for(self.seed, "lap", lap)).permutation(self.rows)
        return self._order


class WholeSet(Stream):
    """All of `rows` at every step, in their order."""

    def __init__(self, rows: Rows, seed: int) -> None:
        super().__init__(rows, len(rows), seed)

    def at(self, step: int) -> Rows:
        return self.rows


def evened_out(rows: Rows, labels: Rows) -> Rows:
    """`rows`, with those of each class repeated until it is as common as the commonest."""
    classes, counts = np.unique(labels[rows], return_counts=True)
    return np.concatenate([np.resize(rows[labels[rows] == label], counts.max()) for label in classes])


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
