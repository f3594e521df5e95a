"""Small images stay on the device as bytes, and get FixMatch's views there, many at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.pixel_cache import PixelCache
from lowland.common.data.prefetch import prefetch
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.samplers import InfiniteSampler
from lowland.common.data.table import ImageTable
from lowland.common.data.views.batched import Draws, cut_out, operated, shifted
from lowland.common.data.views.loader import Samplers, ViewLoader
from lowland.common.utils.distributed import DistributedContext

LARGEST_SIDE = 64
MOST_BYTES = 2**30
BYTES_AT_ONCE = 2**26
MOST_STEPS_AT_ONCE = 32
MOST_WORKERS = 8  # they have work for one pass over the data only


def fits(images: int, preprocessing: Preprocessing) -> bool:
    return preprocessing.longer_side <= LARGEST_SIDE and images * preprocessing.bytes <= MOST_BYTES


class ResidentViewLoader(ViewLoader):
    def __init__(
        self,
        table: ImageTable,
        preprocessing: Preprocessing,
        flip: bool,
        strong_ops: int,
        distributed: DistributedContext,
    ) -> None:
        super().__init__(table, preprocessing, distributed)
        self.flip = flip
        self.strong_ops = strong_ops

    def views(
        self, samplers: Samplers, steps: range, device: torch.device, workers: int
    ) -> Iterator[list[list[Tensor]]]:
        cache, images = PixelCache(self.table, self.preprocessing), sum(sampler.size for sampler, _ in samplers)
        store = torch.empty(len(self.table.labels), *cache.shape, dtype=torch.uint8, device=device)
        # Several steps at once, because each operation costs a few kernels however few images get it.
        step_bytes = images // self.distributed.world_size * self.preprocessing.bytes
        most, at_once = min(max(1, BYTES_AT_ONCE // step_bytes), MOST_STEPS_AT_ONCE), 1
        new_rows = self._new_rows([copy(sampler) for sampler, _ in samplers], steps)
        workers = min(workers, MOST_WORKERS, len(steps) // 2)
        with closing(prefetch(partial(_read, cache), new_rows, device, workers)) as arrivals:
            while steps:
                some, steps = steps[:at_once], steps[at_once:]
                for rows, pixels in islice(arrivals, len(some)):
                    store.index_copy_(0, rows.to(device, non_blocking=True), pixels.to(device, non_blocking=True))
                made = [self._draw(store, sampler, some, strong) for sampler, strong in samplers]
                for index in range(len(some)):
                    yield [[view[index] for view in views] for views in made]
                at_once = min(2 * at_once, most)  # few at first, so that a run starts at once

    def _new_rows(self, samplers: list[InfiniteSampler], steps: range) -> Iterator[Rows]:
        """For each step, the rows that no step before it has drawn, until there are no more."""
        missing = np.zeros(len(self.table.labels), bool)
        missing[np.concatenate([sampler.rows for sampler in samplers])] = True
        for step in steps:
            rows = np.concatenate([self.rows(sampler, step) for sampler in samplers])
            yield np.unique(rows[missing[rows]])
            missing[rows] = False
            if not missing.any():
                return

    def _draw(self, store: Tensor, sampler: InfiniteSampler, steps: range, strong: bool) -> list[Sequence[Tensor]]:
        rows = np.concatenate([self.rows(sampler, step) for step in steps])
        draws = np.concatenate([self.draws(sampler, step, draws_for(self.strong_ops)) for step in steps])
        return [view.chunk(len(steps)) for view in views_of(store, rows, draws, self.flip, strong)]


def _read(cache: PixelCache, rows: Rows) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(rows), cache.read(rows).pixels


def draws_for(strong_ops: int) -> int:
    """Three for each of two shifts and a cutout, and two for each operation."""
    return 9 + 2 * strong_ops


def views_of(store: Tensor, rows: Rows, draws: Draws, flip: bool, strong: bool) -> list[Tensor]:
    """The weak views of `rows`, and then any strong ones."""
    of_weak, of_strong, of_cutout, of_operations = np.split(draws, [3, 6, 9], axis=1)
    views = [shifted(store, rows, of_weak, flip)]
    if strong:
        views.append(cut_out(operated(shifted(store, rows, of_strong, flip), of_operations), of_cutout))
    return views
