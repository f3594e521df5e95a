"""Large images go from the cache to the device as they are, and get their views there, a step at a time."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.pixel_cache import Decoded, PixelCache
from lowland.common.data.prefetch import prefetch
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.settings import DataSettings
from lowland.common.data.table import ImageTable
from lowland.common.data.views.batched import (
    CROP_DRAWS,
    JITTER_DRAWS,
    Draws,
    cropped,
    cut_out,
    jittered,
    operated,
    shifted,
)
from lowland.common.data.views.loader import Samplers, ViewLoader
from lowland.common.utils.distributed import DistributedContext

MARGIN = 1.2  # so that the smallest crop, of 0.7 of the area, still has the model's resolution
WEAK_DRAWS = CROP_DRAWS + JITTER_DRAWS


class DeviceViewLoader(ViewLoader):
    def __init__(
        self,
        table: ImageTable,
        preprocessing: Preprocessing,
        data: DataSettings,
        distributed: DistributedContext,
        crops: bool,
    ) -> None:
        """A weak view is DomainBed's if it `crops`, and otherwise FixMatch's."""
        super().__init__(table, preprocessing, distributed)
        self.data = data
        self.crops = crops

    def views(
        self, samplers: Samplers, steps: range, device: torch.device, workers: int
    ) -> Iterator[list[list[Tensor]]]:
        side = math.ceil(MARGIN * self.preprocessing.longer_side) if self.crops else None
        read = partial(self._read, PixelCache(self.table, self.preprocessing, side), samplers)
        shares = [len(self.distributed.shard(sampler.size)) for sampler, _ in samplers]
        needs_strong = [strong for _, strong in samplers]
        twice = np.flatnonzero(np.repeat(needs_strong, shares))
        places, count = np.concatenate([np.arange(sum(shares)), twice]), sum(shares)

        with closing(prefetch(read, steps, device, workers)) as reads:
            for step, (pixels, sizes) in zip(steps, reads, strict=True):
                numbers = 2 * WEAK_DRAWS + 3 + 2 * self.data.strong_ops
                draws = np.concatenate([self.draws(sampler, step, numbers) for sampler, _ in samplers])
                of_weak, of_strong, of_cutout, of_operations = np.split(
                    draws, np.cumsum([WEAK_DRAWS, WEAK_DRAWS, 3]), 1
                )
                # All samplers' views at once, since an operation costs the host the same for any number of images.
                of_both = np.concatenate([of_weak, of_strong[twice]])
                views = self._weak(pixels.to(device, non_blocking=True), sizes.numpy(), places, of_both)
                if len(twice):
                    cut_out(operated(views[count:], of_operations[twice]), of_cutout[twice])
                weak = views[:count].split(shares)
                strong = views[count:].split(
                    [share * wanted for share, wanted in zip(shares, needs_strong, strict=True)]
                )
                yield [list(pair[: 1 + wanted]) for *pair, wanted in zip(weak, strong, needs_strong, strict=True)]

    def _read(self, cache: PixelCache, samplers: Samplers, step: int) -> Decoded:
        return cache.read(np.concatenate([self.rows(sampler, step) for sampler, _ in samplers]))

    def _weak(self, pixels: Tensor, sizes: Rows, places: Rows, draws: Draws) -> Tensor:
        if not self.crops:
            return shifted(pixels, places, draws[:, :3], self.data.flip)
        crops = cropped(pixels, places, sizes[places], draws[:, :CROP_DRAWS], self.data.flip, self.preprocessing.size)
        return jittered(crops, draws[:, CROP_DRAWS:])
