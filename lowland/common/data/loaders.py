"""The loaders of the built-in views, which differ only in where they make them, and of a frozen model's features."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lowland.common.data import batched
from lowland.common.data.batched import RandAugment
from lowland.common.data.batches import InfiniteSampler, Samplers, StepViews, ViewLoader
from lowland.common.data.operations import to_device
from lowland.data.images import Rows
from lowland.data.loading import Decoded, PixelCache, prefetch
from lowland.data.preprocessing import Preprocessing
from lowland.data.settings import DataSettings
from lowland.data.table import ImageTable
from lowland.models.embedding import Features
from lowland.models.scoring import EvalLoader
from lowland.utils.distributed import DistributedContext
from lowland.utils.messages import InputError

if TYPE_CHECKING:
    from lowland.common.data.augment import Views

MARGIN = 1.2  # so that the smallest crop, of 0.7 of the area, still has the model's resolution
LARGEST_RESIDENT_SIDE = 64
MOST_RESIDENT_BYTES = 2**30
BYTES_AT_ONCE = 2**26
MOST_STEPS_AT_ONCE = 32
MOST_RESIDENT_WORKERS = 8  # they have work for one pass over the data only


@dataclass
class BuiltInViewLoader(ViewLoader):
    """Makes DomainBed's weak views if it `crops`, and otherwise FixMatch's. Its subclasses say where."""

    data: DataSettings
    crops: bool

    def _cache(self) -> PixelCache:
        side = math.ceil(MARGIN * self.preprocessing.longer_side) if self.crops else None
        return PixelCache(self.table, self.preprocessing, side)

    def _all_rows(self, samplers: Samplers, step: int) -> Rows:
        return np.concatenate([self.rows(sampler, step) for sampler, _ in samplers])

    def _augment(self, images: Decoded, places: Rows, samplers: Samplers, steps: range) -> list[StepViews]:
        """Returns the views of each step and sampler, whose rows lie in turn at `places` in `images`.

        All are made at once, since an operation costs the host the same for any number of images.
        """
        rand_augment = batched.RandAugment(self.data.strong, self.data.strong_ops, self.data.cutout)
        weak_draws = batched.CROP_DRAWS + batched.JITTER_DRAWS if self.crops else batched.SHIFT_DRAWS
        numbers = 2 * weak_draws + rand_augment.draws
        draws = [self.draws(sampler, step, numbers) for step in steps for sampler, _ in samplers]
        counts = np.array([len(each) for each in draws])
        wants_strong = np.array([strong for _ in steps for _, strong in samplers])
        of_first, of_second, of_strong = np.split(np.concatenate(draws), [weak_draws, 2 * weak_draws], axis=1)

        # A strong view starts from a second weak view.
        twice = wants_strong.repeat(counts)
        both = self._weak(images, np.concatenate([places, places[twice]]), np.concatenate([of_first, of_second[twice]]))
        first, second = both[: len(places)], both[len(places) :]
        if len(second):
            rand_augment.apply(second, of_strong[twice])
        weak = iter(first.split(counts.tolist()))
        strong = iter(second.split(counts[wants_strong].tolist()))
        return [[[next(weak), next(strong)] if wanted else [next(weak)] for _, wanted in samplers] for _ in steps]

    def _weak(self, images: Decoded, places: Rows, draws: batched.Draws) -> Tensor:
        if not self.crops:
            return batched.shifted(images.pixels, places, draws, bool(self.data.flip))
        sizes, size = images.sizes.numpy()[places], self.preprocessing.size
        return batched.cropped_and_jittered(images.pixels, places, sizes, draws, bool(self.data.flip), size)

    def _read(self, cache: PixelCache, samplers: Samplers, step: int) -> Decoded:
        return cache.read(self._all_rows(samplers, step))

    def _of_step(self, images: Decoded, samplers: Samplers, step: int) -> StepViews:
        return self._augment(images, np.arange(len(images.pixels)), samplers, range(step, step + 1))[0]


class WorkerViewLoader(BuiltInViewLoader):
    """Has workers read each step's images and make their views."""

    def views(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        return prefetch(partial(self._in_worker, self._cache(), samplers), steps, device, workers)

    def _in_worker(self, cache: PixelCache, samplers: Samplers, step: int) -> StepViews:
        return self._of_step(self._read(cache, samplers, step), samplers, step)


class DeviceViewLoader(BuiltInViewLoader):
    """Has workers read each step's images, and makes their views on the device."""

    def views(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        with closing(prefetch(partial(self._read, self._cache(), samplers), steps, device, workers)) as reads:
            for step, (pixels, sizes) in zip(steps, reads, strict=True):
                yield self._of_step(Decoded(pixels.to(device, non_blocking=True), sizes), samplers, step)


class ResidentViewLoader(BuiltInViewLoader):
    """Keeps small images on the device as bytes, and makes FixMatch's views there."""

    @staticmethod
    def fits(images: int, preprocessing: Preprocessing) -> bool:
        small = preprocessing.longer_side <= LARGEST_RESIDENT_SIDE
        return small and images * preprocessing.bytes <= MOST_RESIDENT_BYTES

    def views(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        cache = self._cache()
        store = torch.empty(len(self.table.labels), *cache.shape, dtype=torch.uint8, device=device)
        images = Decoded(store, sizes=torch.empty(0))  # only crops need sizes
        # Several steps at once, because each operation costs a few kernels however few images get it.
        step_bytes = len(self._all_rows(samplers, steps.start)) * self.preprocessing.bytes
        most = min(max(1, BYTES_AT_ONCE // step_bytes), MOST_STEPS_AT_ONCE)
        at_once = 1  # few at first, so that a run starts at once
        new_rows = self._new_rows([(copy(sampler), strong) for sampler, strong in samplers], steps)
        workers = min(workers, MOST_RESIDENT_WORKERS, len(steps) // 2)
        with closing(prefetch(partial(_with_pixels, cache), new_rows, device, workers)) as arrivals:
            while steps:
                some, steps = steps[:at_once], steps[at_once:]
                for rows, pixels in islice(arrivals, len(some)):
                    store.index_copy_(0, rows.to(device, non_blocking=True), pixels.to(device, non_blocking=True))
                places = np.concatenate([self._all_rows(samplers, step) for step in some])
                yield from self._augment(images, places, samplers, some)
                at_once = min(2 * at_once, most)

    def _new_rows(self, samplers: Samplers, steps: range) -> Iterator[Rows]:
        """Yields, for each step, the rows that no step before it has drawn, until there are no more."""
        missing = np.zeros(len(self.table.labels), bool)
        missing[np.concatenate([sampler.rows for sampler, _ in samplers])] = True
        for step in steps:
            rows = self._all_rows(samplers, step)
            yield np.unique(rows[missing[rows]])
            missing[rows] = False
            if not missing.any():
                return


def _with_pixels(cache: PixelCache, rows: Rows) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(rows), cache.read(rows).pixels


@dataclass
class FeatureViewLoader(ViewLoader):
    features: Features

    def views(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        """Yields the images as the backbone saw them, for pictures."""
        for step in steps:
            yield [self._images(sampler, step, strong) for sampler, strong in samplers]

    def inputs(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        for step in steps:
            yield [self._features(sampler, step, strong, device) for sampler, strong in samplers]

    def _images(self, sampler: InfiniteSampler, step: int, strong: bool) -> list[Tensor]:
        pixels = EvalLoader(self.table.images, self.preprocessing).pixels(self.rows(sampler, step))
        return [pixels, pixels] if strong else [pixels]

    def _features(self, sampler: InfiniteSampler, step: int, strong: bool, device: torch.device) -> list[Tensor]:
        places = to_device(np.searchsorted(self.features.rows, self.rows(sampler, step)), device)
        weak = self.features.values[places][..., None, None]
        if not strong:
            return [weak]
        doubled_or_dropped = 2 * (self.draws(sampler, step, weak.shape[1]) < 0.5).astype(np.float32)
        return [weak, weak * to_device(doubled_or_dropped, device).view_as(weak)]


def view_loader(
    table: ImageTable,
    preprocessing: Preprocessing,
    data: DataSettings,
    distributed: DistributedContext,
    gpu: bool,
    augmentation: Callable[[DataSettings, int], "Views | None"],
    crops: bool,
) -> ViewLoader:
    """Picks the loader. `crops` asks for DomainBed's weak view, and `augmentation` is the objective's."""
    size = preprocessing.size
    data = data.model_copy(update={"image_size": size if isinstance(size, int) else list(size)})
    own = augmentation(data, preprocessing.channels)
    built_in = own is None and data.augment is None
    if built_in and data.strong == "fixmatch":
        if not crops and ResidentViewLoader.fits(len(table.labels), preprocessing):
            return ResidentViewLoader(table, preprocessing, distributed, data, crops)
        if data.views == "device" or (data.views == "auto" and gpu):
            return DeviceViewLoader(table, preprocessing, distributed, data, crops)
    elif data.views == "device":
        raise InputError(
            "Only workers make the views of data.augment, data.strong or this objective. Set data.views=auto."
        )
    if built_in:
        return WorkerViewLoader(table, preprocessing, distributed, data, crops)
    from lowland.common.data.augment import PipelineViewLoader, custom_views  # it takes seconds to import

    pipelines = own or custom_views(data.augment or [], RandAugment(data.strong, data.strong_ops, data.cutout))
    return PipelineViewLoader(table, preprocessing, distributed, pipelines)
