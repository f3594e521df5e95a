"""The views of `data.augment` and of an objective, made by albumentations. No other module touches it."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, TypeAlias

import cv2
import numpy as np
import torch
from torch import Tensor

from lowland.common.data.batched import ASPECTS, RandAugment
from lowland.common.data.batches import InfiniteSampler, Samplers, ViewLoader
from lowland.data.images import Pixels
from lowland.data.loading import prefetch
from lowland.data.preprocessing import Size, sides, to_image
from lowland.utils.messages import InputError, suggest
from lowland.utils.randomness import seed_for

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks the network for its latest version
import albumentations as A

from lowland.common.data.batches import StepViews

Transform: TypeAlias = A.BasicTransform | A.BaseCompose


def contrastive(size: Size, flip: bool, channels: int) -> list[Transform]:
    """Returns SimCLR's augmentation at half strength, and without its blur."""
    height, width = sides(size)
    aspects = tuple(aspect * width / height for aspect in ASPECTS)
    # Shrinking averages over areas, as PIL's does. OpenCV's default would alias.
    transforms = [A.RandomResizedCrop((height, width), (0.2, 1.0), aspects, area_for_downscale="image")]
    if flip:
        transforms.append(A.HorizontalFlip(p=0.5))
    transforms.append(A.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1, p=0.8))
    if channels == 3:
        transforms.append(A.ToGray(p=0.2))
    return transforms


class Views:
    """Draws an image's views from a seed. Left to itself, albumentations repeats its draws in every worker."""

    def __init__(self, weak: Sequence[Transform], strong: Transform | RandAugment | None, resize_first: bool) -> None:
        """A strong view is a weak view of its own, followed by any `strong`.

        `resize_first` says whether `weak` expects the model's size, or makes it from the whole image.
        """
        self.strong = strong
        self.resize_first = resize_first
        self._first = A.Compose(list(weak))
        self._second = A.Compose([*weak, strong]) if isinstance(strong, Transform) else self._first

    def draw(self, pixels: Pixels, seed: int, strong: bool) -> list[Pixels]:
        """Returns the weak view and, if asked, the strong one. A `RandAugment` is left for the whole batch."""
        cv2.setNumThreads(0)  # here, because it must reach every worker
        generators = np.random.default_rng(seed), Random(seed)
        views = []
        for pipeline in [self._first, self._second] if strong else [self._first]:
            pipeline.set_random_state(*generators)
            views.append(pipeline(image=pixels)["image"])
        return views


@dataclass
class PipelineViewLoader(ViewLoader):
    """Has workers decode each image whenever it is drawn, since a pipeline may want all of its pixels."""

    pipelines: Views

    def views(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        return prefetch(partial(self._of_step, samplers), steps, device, workers)

    def _of_step(self, samplers: Samplers, step: int) -> StepViews:
        return [self._of_sampler(sampler, step, strong) for sampler, strong in samplers]

    def _of_sampler(self, sampler: InfiniteSampler, step: int, strong: bool) -> list[Tensor]:
        rows = sampler.at(step)
        drawn = []
        for position in self.distributed.shard(len(rows)):
            with self.table.naming_faults(rows[position]):
                image = self.table.images.open(rows[position], at_least=2 * self.preprocessing.longer_side)
                pixels = self.preprocessing.pixels(image, self.pipelines.resize_first)
                own = self.pipelines.draw(pixels, seed_for(sampler.view_seed, "views", step, position), strong)
                drawn.append([self.preprocessing.pixels(to_image(view)) for view in own])
        views = [torch.from_numpy(np.stack(view)) for view in zip(*drawn, strict=True)]
        if strong and isinstance(rand_augment := self.pipelines.strong, RandAugment):
            rand_augment.apply(views[1], self.draws(sampler, step, rand_augment.draws))
        return views


def custom_views(pipeline: list[Any], strong: RandAugment | None) -> Views:
    """Builds a user's pipeline. It gets the whole image, and what it makes is resized as a scored image is."""
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "Argument.* not valid")  # how it reports an unknown one
            weak = list(map(_named_transform, pipeline))
    except (ValueError, TypeError, UserWarning) as error:
        raise InputError(f"data.augment: {' '.join(str(error).split()):.300}") from error
    return Views(weak, strong, resize_first=False)


def _named_transform(entry: Any) -> Transform:
    """Builds `Name` or `{Name: {argument: value}}`. Those such as OneOf hold others under `transforms`."""
    if not isinstance(entry, str) and not (isinstance(entry, dict) and len(entry) == 1):
        raise ValueError(
            f"each entry is a name, or one name with its arguments, as in {{Rotate: {{limit: 20}}}}, not {entry}."
        )
    name, arguments = (entry, {}) if isinstance(entry, str) else next(iter(entry.items()))
    known = {key: kind for key, kind in vars(A).items() if isinstance(kind, type) and issubclass(kind, Transform)}
    if name in ("Normalize", "ToFloat", "ToTensorV2"):
        raise ValueError(f"remove {name}. Lowland converts and normalizes the images itself.")
    if name not in known:
        raise ValueError(f"albumentations has no '{name}'. {suggest(str(name), known)}")
    arguments = dict(arguments or {})
    if "transforms" in arguments:
        arguments["transforms"] = [_named_transform(inner) for inner in arguments["transforms"]]
    return known[name](**arguments)
