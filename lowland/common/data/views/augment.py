"""Weak and strong views, made one image at a time by loader workers. No other module touches albumentations."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random
from typing import Any, TypeAlias

import cv2
import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from lowland.common.data.images import Pixels
from lowland.common.data.prefetch import prefetch
from lowland.common.data.preprocessing import Preprocessing, Size, sides
from lowland.common.data.samplers import InfiniteSampler
from lowland.common.data.settings import DataSettings
from lowland.common.data.table import ImageTable
from lowland.common.data.views.loader import Samplers, ViewLoader
from lowland.common.data.views.operations import ASPECTS, CROP_AREA, GRAY, GRAY_CHANCE, JITTER, MAGNITUDES
from lowland.common.utils.distributed import DistributedContext
from lowland.common.utils.errors import InputError, suggest
from lowland.common.utils.randomness import seed_for

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks the network for its latest version
import albumentations as A

Transform: TypeAlias = A.BasicTransform | A.BaseCompose


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=_gray(image))


def _gray(image: Image.Image) -> tuple[int, ...]:
    return (GRAY,) * len(image.getbands())


OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, _: image,
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "brightness": lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    "color": lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    "contrast": lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    "sharpness": lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor),
    "posterize": lambda image, bits: ImageOps.posterize(image, min(int(bits), 8)),
    "solarize": lambda image, level: ImageOps.solarize(image, int(256 * level)),
    "rotate": lambda image, degrees: image.rotate(degrees, fillcolor=_gray(image)),
    "shear_x": lambda image, slope: _affine(image, 1, slope, 0, 0, 1, 0),
    "shear_y": lambda image, slope: _affine(image, 1, 0, 0, slope, 1, 0),
    "translate_x": lambda image, share: _affine(image, 1, 0, share * image.width, 0, 1, 0),
    "translate_y": lambda image, share: _affine(image, 1, 0, 0, 0, 1, share * image.height),
}


class RandAugment(A.ImageOnlyTransform):
    """Random operations at uniform magnitudes, then a gray cutout of up to half the shorter side."""

    def __init__(self, operations: int) -> None:
        super().__init__(p=1)
        self.operations = operations

    def apply(self, pixels: Pixels, **_: Any) -> Pixels:
        random = self.py_random
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        for name in random.choices(list(OPERATIONS), k=self.operations):
            image = OPERATIONS[name](image, random.uniform(*MAGNITUDES[name]))
        pixels = np.atleast_3d(np.array(image))
        side = round(random.uniform(0, 0.5) * min(image.size))
        top, left = random.randrange(image.height) - side // 2, random.randrange(image.width) - side // 2
        pixels[max(top, 0) : top + side, max(left, 0) : left + side] = GRAY
        return pixels


class TorchvisionRandAugment(A.ImageOnlyTransform):
    def __init__(self, operations: int) -> None:
        from torchvision import transforms  # it takes seconds to import

        super().__init__(p=1)
        self.transform = transforms.RandAugment(operations, magnitude=10)

    def apply(self, pixels: Pixels, **_: Any) -> Pixels:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.py_random.getrandbits(62))
            image = self.transform(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        return np.atleast_3d(np.array(image))


def rand_augment(data: DataSettings) -> Transform:
    return {"fixmatch": RandAugment, "torchvision": TorchvisionRandAugment}[data.strong](data.strong_ops)


class Shift(A.ImageOnlyTransform):
    """A shift of up to an eighth of the side, with reflection. It costs a quarter of `Pad` and `RandomCrop`."""

    def __init__(self) -> None:
        super().__init__(p=1)

    def apply(self, pixels: Pixels, **_: Any) -> Pixels:
        height, width = pixels.shape[:2]
        down, across = height // 8, width // 8
        padded = cv2.copyMakeBorder(pixels, down, down, across, across, cv2.BORDER_REFLECT_101)
        top, left = self.py_random.randint(0, 2 * down), self.py_random.randint(0, 2 * across)
        return np.atleast_3d(padded[top : top + height, left : left + width])


def mirror(flip: bool) -> list[Transform]:
    return [A.HorizontalFlip(p=0.5)] if flip else []


def _random_crop(size: Size, least_area: float) -> Transform:
    """Shrinking averages over areas, as PIL's does; OpenCV's default would alias."""
    height, width = sides(size)
    aspects = tuple(aspect * width / height for aspect in ASPECTS)
    return A.RandomResizedCrop((height, width), (least_area, 1.0), aspects, area_for_downscale="image")


def crop_and_jitter(size: Size, flip: bool, channels: int) -> list[Transform]:
    """DomainBed's augmentation."""
    crop = _random_crop(size, CROP_AREA)
    jitter = A.ColorJitter(brightness=JITTER, contrast=JITTER, saturation=JITTER, hue=JITTER, p=1)
    return [crop, *mirror(flip), jitter, *([A.ToGray(p=GRAY_CHANCE)] if channels == 3 else [])]


def contrastive(size: Size, flip: bool, channels: int) -> list[Transform]:
    """SimCLR's augmentation at half strength, and without its blur."""
    crop = _random_crop(size, 0.2)
    jitter = A.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1, p=0.8)
    return [crop, *mirror(flip), jitter, *([A.ToGray(p=0.2)] if channels == 3 else [])]


class Views:
    """Draws an image's views from a seed. Left to itself, albumentations repeats its draws in every worker."""

    def __init__(self, weak: Sequence[Transform], strong: Transform | None, resize_first: bool) -> None:
        """`resize_first` says whether `weak` expects the model's size, or makes it from the whole image.

        With no `strong` transform, the strong view is just another weak one.
        """
        self.resize_first = resize_first
        self._weak = A.Compose(list(weak))
        self._strong = self._weak if strong is None else A.Compose([*weak, strong])

    def draw(self, pixels: Pixels, seed: int, strong: bool) -> list[Pixels]:
        """The weak view and, if asked for, a strong view that starts from a weak view of its own."""
        cv2.setNumThreads(0)  # here, because it must reach every worker
        generators = np.random.default_rng(seed), Random(seed)
        views = []
        for pipeline in [self._weak, self._strong][: 1 + strong]:
            pipeline.set_random_state(*generators)
            views.append(pipeline(image=pixels)["image"])
        return views


class WorkerViewLoader(ViewLoader):
    """Decodes each image whenever it is drawn, so memory holds none."""

    def __init__(
        self, table: ImageTable, preprocessing: Preprocessing, pipelines: Views, distributed: DistributedContext
    ) -> None:
        super().__init__(table, preprocessing, distributed)
        self.pipelines = pipelines

    def views(
        self, samplers: Samplers, steps: range, device: torch.device, workers: int
    ) -> Iterator[list[list[Tensor]]]:
        return prefetch(partial(self._of_step, samplers), steps, device, workers)

    def _of_step(self, samplers: Samplers, step: int) -> list[list[Tensor]]:
        return [self._of_sampler(sampler, step, strong) for sampler, strong in samplers]

    def _of_sampler(self, sampler: InfiniteSampler, step: int, strong: bool) -> list[Tensor]:
        rows, drawn = sampler.at(step), []
        for position in self.distributed.shard(len(rows)):
            with self.table.naming_faults(rows[position]):
                image = self.table.images.open(rows[position], at_least=2 * self.preprocessing.longer_side)
                pixels = self.preprocessing.pixels(image, self.pipelines.resize_first)
                drawn.append(self.pipelines.draw(pixels, seed_for(sampler.view_seed, "views", step, position), strong))
        return [torch.from_numpy(np.stack(view)) for view in zip(*drawn, strict=True)]


def custom_views(pipeline: list[Any], size: Size, strong: Transform | None) -> Views:
    """A user's pipeline gets the whole image, and what it makes is resized to the model's size."""
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "Argument.* not valid")  # how it reports an unknown one
            weak = [*map(_named_transform, pipeline), A.Resize(*sides(size), area_for_downscale="image")]
    except (ValueError, TypeError, UserWarning) as error:
        raise InputError(f"data.augment: {' '.join(str(error).split()):.300}") from error
    return Views(weak, strong, resize_first=False)


def _named_transform(entry: Any) -> Transform:
    """From `Name` or `{Name: {argument: value}}`. Those such as OneOf hold others under `transforms`."""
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
