"""Small images stay on the device as bytes, and get FixMatch's views there, many at a time.

All draws are made on the host. So it knows which images get which operation, and never has to ask the device.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowland.common.data.catalog import Catalog
from lowland.common.data.images import Pixels, Rows
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.samplers import InfiniteSampler
from lowland.common.data.views import operations
from lowland.common.data.views.loader import Samplers, ViewLoader, naming_faults
from lowland.common.data.views.operations import GRAY, MAGNITUDES, pick, to_device
from lowland.common.utils.distributed import DistributedContext
from lowland.common.utils.randomness import seed_for

LARGEST_SIDE = 64
MOST_BYTES = 2**30
BYTES_AT_ONCE = 2**23
MOST_STEPS_AT_ONCE = 16

Draws: TypeAlias = NDArray[np.float64]
"""Uniform numbers, a row for each image."""


def fits(images: int, preprocessing: Preprocessing) -> bool:
    return preprocessing.size <= LARGEST_SIDE and images * preprocessing.bytes <= MOST_BYTES


class Store:
    """The catalog's images on a device. Each is decoded when it is first drawn, so a run starts at once."""

    def __init__(self, catalog: Catalog, preprocessing: Preprocessing, device: torch.device) -> None:
        self.catalog = catalog
        self.preprocessing = preprocessing
        self.present = np.zeros(len(catalog.labels), bool)
        shape = len(self.present), preprocessing.size, preprocessing.size, preprocessing.channels
        self.pixels = torch.empty(shape, dtype=torch.uint8, device=device)

    def fetch(self, rows: Rows) -> None:
        if len(new := np.unique(rows[~self.present[rows]])):
            device, decoded = self.pixels.device, np.stack([self._decode(row) for row in new])
            self.pixels.index_copy_(0, to_device(new, device), to_device(decoded, device))
            self.present[new] = True

    def _decode(self, row: int) -> Pixels:
        with naming_faults(self.catalog, row):
            return self.preprocessing.pixels(self.catalog.images.open(row, at_least=2 * self.preprocessing.size))


class ResidentViewLoader(ViewLoader):
    def __init__(
        self,
        catalog: Catalog,
        preprocessing: Preprocessing,
        flip: bool,
        strong_ops: int,
        distributed: DistributedContext,
    ) -> None:
        super().__init__(catalog, preprocessing, distributed)
        self.flip = flip
        self.strong_ops = strong_ops

    def views(
        self, samplers: Samplers, steps: range, device: torch.device, workers: int
    ) -> Iterator[list[list[Tensor]]]:
        store = Store(self.catalog, self.preprocessing, device)
        # Several steps at once, because each operation costs a few kernels however few images get it.
        step_bytes = (
            sum(sampler.size for sampler, _ in samplers) // self.distributed.world_size * self.preprocessing.bytes
        )
        at_once = min(max(1, BYTES_AT_ONCE // step_bytes), MOST_STEPS_AT_ONCE)
        for start in range(0, len(steps), at_once):
            some = steps[start : start + at_once]
            made = [self._draw(store, sampler, some, strong) for sampler, strong in samplers]
            for index in range(len(some)):
                yield [[view.unflatten(0, (len(some), -1))[index] for view in views] for views in made]

    def _draw(self, store: Store, sampler: InfiniteSampler, steps: range, strong: bool) -> list[Tensor]:
        share = self.distributed.shard(sampler.size)
        rows = np.concatenate([sampler.at(step)[share] for step in steps])
        generators = (np.random.default_rng(seed_for(sampler.seed, "views", step)) for step in steps)
        draws = np.concatenate([draws_for(sampler.size, self.strong_ops, each)[share] for each in generators])
        store.fetch(rows)
        return views_of(store.pixels, rows, draws, self.flip, strong)


def draws_for(images: int, strong_ops: int, generator: np.random.Generator) -> Draws:
    """Three for each of two shifts and a cutout, and two for each operation."""
    return generator.random((images, 9 + 2 * strong_ops))


def views_of(store: Tensor, rows: Rows, draws: Draws, flip: bool, strong: bool) -> list[Tensor]:
    """The weak views of `rows`, and then any strong ones."""
    of_weak, of_strong, of_cutout, of_operations = np.split(draws, [3, 6, 9], axis=1)
    views = [shifted(store, rows, of_weak, flip)]
    if strong:
        views.append(cut_out(operated(shifted(store, rows, of_strong, flip), of_operations), of_cutout))
    return views


def shifted(store: Tensor, rows: Rows, draws: Draws, flip: bool) -> Tensor:
    """The weak views of `rows`: a mirror at random, and a shift of up to an eighth of the side with reflection."""
    side = store.shape[1]
    most, last = side // 8, side - 1
    shifts = (draws[:, :2, None] * (2 * most + 1)).astype(np.int64) - most
    y, x = (last - abs(last - abs(np.arange(side) + shifts))).transpose(1, 0, 2)
    x = np.where(flip & (draws[:, 2:] < 0.5), last - x, x)
    lines, columns = to_device(np.stack([(rows[:, None] * side + y) * side, x]), store.device)
    return pick(store, lines[:, :, None] + columns[:, None, :])


def operated(pixels: Tensor, draws: Draws) -> Tensor:
    """Applies, in place, an operation for each pair of draws: its choice and its magnitude."""
    low, high = np.array(list(MAGNITUDES.values())).T
    for choice, level in zip(draws.T[::2], draws.T[1::2], strict=True):
        chosen = (choice * len(MAGNITUDES)).astype(np.int64)
        order, counts = chosen.argsort(), np.bincount(chosen, minlength=len(MAGNITUDES)).tolist()
        magnitudes = (low[chosen] + level * (high - low)[chosen]).astype(np.float32)
        groups = (to_device(array, pixels.device).split(counts) for array in (order, magnitudes[order]))
        for name, members, magnitude in zip(MAGNITUDES, *groups, strict=True):
            if len(members):
                pixels.index_copy_(0, members, operations.apply(name, pixels.index_select(0, members), magnitude))
    return pixels


def cut_out(pixels: Tensor, draws: Draws) -> Tensor:
    """Paints, in place, a gray square of up to half the side."""
    side, channels = pixels.shape[2:]
    width = np.rint(draws[:, :1, None] * side / 2)
    first = np.floor(draws[:, 1:, None] * side) - width // 2
    inside = (first <= np.arange(side)) & (np.arange(side) < first + width)
    lines, columns = (to_device(mask, pixels.device) for mask in (inside[:, 0], inside[:, 1].repeat(channels, 1)))
    pixels.flatten(2).masked_fill_(lines[:, :, None] & columns[:, None, :], GRAY)
    return pixels
