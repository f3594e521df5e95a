"""The built-in views, made for many images at once on any device.

All draws are made on the host. So it knows which images get which operation, and never has to ask the device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import embedding_bag

from lowland.common.data.operations import GRAY, JITTERS, OPERATIONS, Operation, grayscale, pick, to_device
from lowland.data.images import Rows
from lowland.data.preprocessing import Size, sides

Draws: TypeAlias = NDArray[np.float64]
"""Uniform numbers, a row for each image."""

CROP_AREA, JITTER, GRAY_CHANCE = 0.7, 0.3, 0.1  # DomainBed's
ASPECTS = 3 / 4, 4 / 3  # of a random crop, over that of the model's size
ATTEMPTS = 10
SHIFT_DRAWS = CUTOUT_DRAWS = 3
CROP_DRAWS = 2 * ATTEMPTS + 3
JITTER_DRAWS = 2 * len(JITTERS) + 1
MOST_SHRINKING = 2  # to the longer side
CPU_PIXELS_AT_ONCE = 2**18  # so that their floats stay in the processor's cache


@dataclass(frozen=True)
class RandAugment:
    """Turns weak views into strong ones. `kind` is `data.strong`."""

    kind: str
    operations: int
    cutout: bool = True

    @property
    def draws(self) -> int:
        return CUTOUT_DRAWS + 2 * self.operations

    def apply(self, pixels: Tensor, draws: Draws) -> None:
        """Changes the images in place."""
        if self.kind == "fixmatch":
            operate(pixels, draws[:, CUTOUT_DRAWS:])
            if self.cutout:
                cut_out(pixels, draws[:, :CUTOUT_DRAWS])
            return
        from torchvision import transforms  # it takes seconds to import

        transform = transforms.RandAugment(self.operations, magnitude=10)
        with torch.random.fork_rng(devices=[]):
            for image, draw in zip(pixels.squeeze(3).numpy(), draws[:, 0], strict=True):
                torch.default_generator.manual_seed(int(draw * 2**32))
                image[:] = transform(Image.fromarray(image))


def shifted(store: Tensor, rows: Rows, draws: Draws, flip: bool) -> Tensor:
    """Makes FixMatch's weak views: a mirror at random, and a shift of up to an eighth of the side with reflection."""
    height, width = store.shape[1:3]
    y = _shifted_places(height, draws[:, :1])
    x = _shifted_places(width, draws[:, 1:2])
    x = np.where(flip & (draws[:, 2:] < 0.5), width - 1 - x, x)
    places = np.concatenate([(rows[:, None] * height + y) * width, x], axis=1).astype(np.int32)
    lines, columns = to_device(places, store.device).split([height, width], dim=1)
    return pick(store, lines[:, :, None] + columns[:, None, :])


def cropped_and_jittered(store: Tensor, rows: Rows, sizes: Rows, draws: Draws, flip: bool, size: Size) -> Tensor:
    """Makes DomainBed's weak views. `sizes` are the images' own, from which `store` may have shrunk them."""
    height, width = sides(size)
    of_box, of_mirror, of_jitter = np.split(draws, [CROP_DRAWS - 1, CROP_DRAWS], axis=1)
    starts, lengths = crop_boxes(sizes, of_box, width / height)
    kept = np.minimum(sizes, store.shape[1]) / sizes
    starts, lengths = starts * kept, lengths * kept
    mirrored = flip & (of_mirror[:, 0] < 0.5)

    views = store.new_empty(len(rows), height, width, store.shape[3])
    at_once = math.ceil(CPU_PIXELS_AT_ONCE / (height * width)) if store.is_cpu else len(rows)
    for first in range(0, len(rows), at_once):
        some = slice(first, first + at_once)
        pixels = store.index_select(0, to_device(rows[some], store.device))
        planes = resized(pixels, starts[some], lengths[some], mirrored[some], size)
        jitter(planes, of_jitter[some])
        views[some] = planes.round_().short().permute(0, 2, 3, 1)  # a CPU is slow from floats straight to bytes
    return views


def operate(pixels: Tensor, draws: Draws) -> None:
    """Applies, in place, an operation for each pair of draws: its choice and its magnitude."""
    lows, highs, operations = zip(*OPERATIONS.values(), strict=True)
    for choice, level in zip(draws.T[::2], draws.T[1::2], strict=True):
        chosen = (choice * len(operations)).astype(np.int64)
        low, high = np.take(lows, chosen), np.take(highs, chosen)
        _apply_chosen(pixels, operations, chosen, low + level * (high - low))


def cut_out(pixels: Tensor, draws: Draws) -> None:
    """Paints, in place, a gray square of up to half the shorter side."""
    height, width, channels = pixels.shape[1:]
    side = np.rint(draws[:, :1] * min(height, width) / 2)

    def inside(length: int, draws: Draws) -> NDArray[np.bool_]:
        first = np.floor(draws * length) - side // 2
        return (first <= np.arange(length)) & (np.arange(length) < first + side)

    lines = to_device(inside(height, draws[:, 1:2]), pixels.device)
    columns = to_device(inside(width, draws[:, 2:]).repeat(channels, 1), pixels.device)
    pixels.flatten(2).masked_fill_(lines[:, :, None] & columns[:, None, :], GRAY)


def crop_boxes(sizes: Rows, draws: Draws, aspect: float = 1) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns each box's top and left, and height and width: the first attempt that fits, or else a central crop."""
    of_area, of_aspect, of_place = np.split(draws, [ATTEMPTS, 2 * ATTEMPTS], axis=1)
    areas = sizes.prod(1, keepdims=True) * (CROP_AREA + (1 - CROP_AREA) * of_area)
    aspects = aspect * ASPECTS[0] * (ASPECTS[1] / ASPECTS[0]) ** of_aspect
    central = np.minimum(sizes, np.rint(sizes[:, ::-1] * ASPECTS[1] * np.array([1 / aspect, aspect])))
    tried = np.rint(np.sqrt(np.stack([areas / aspects, areas * aspects], axis=2)))
    boxes = np.concatenate([tried, central[:, None]], axis=1)
    first = ((boxes > 0) & (boxes <= sizes[:, None])).all(2).argmax(1)
    lengths = boxes[np.arange(len(boxes)), first]
    spare = sizes - lengths
    return np.where(first[:, None] < ATTEMPTS, np.floor((spare + 1) * of_place), spare // 2), lengths


def resized(pixels: Tensor, starts: Draws, lengths: Draws, mirrored: NDArray[np.bool_], size: Size) -> Tensor:
    """Resizes a box of each square image, from [N, H, W, C] bytes to [N, C, H, W] floats.

    Each pixel is the mean of the area that it covers, or of one pixel's if that is more, which is bilinear.
    """
    count, side, _, channels = pixels.shape
    height, width = sides(size)
    taps = math.ceil(MOST_SHRINKING * max(height, width) / min(height, width)) + 1
    lines, line_weights = _covered(starts[:, 0], lengths[:, 0], height, side, taps)
    columns, column_weights = _covered(starts[:, 1], lengths[:, 1], width, side, taps)
    columns[mirrored] = columns[mirrored, ::-1]
    column_weights[mirrored] = column_weights[mirrored, ::-1]

    by_line = _mix_lines(pixels.flatten(2).float(), lines, line_weights)  # [N, H, side * C]
    by_column = _mix_lines(by_line.mT.reshape(count, side, -1), columns, column_weights)  # [N, W, C * H]
    return by_column.mT.contiguous().view(count, channels, height, width)


def jitter(planes: Tensor, draws: Draws) -> None:
    """Changes, in place, the brightness, contrast, saturation and hue in a random order, and turns some images gray."""
    of_order, of_level, of_gray = np.split(draws, [len(JITTERS), 2 * len(JITTERS)], axis=1)
    changes = JITTER * (2 * of_level - 1)
    for chosen in of_order.argsort(1).T:
        _apply_chosen(planes, list(JITTERS.values()), chosen, changes[np.arange(len(chosen)), chosen])
    gray = to_device(np.flatnonzero(of_gray < GRAY_CHANCE), planes.device)
    planes[gray] = grayscale(planes[gray])


def _shifted_places(length: int, draws: Draws) -> Rows:
    most, last = length // 8, length - 1
    places = np.arange(length) + (draws * (2 * most + 1)).astype(np.int64) - most
    return last - abs(last - abs(places))  # reflected at both ends


def _covered(starts: Draws, lengths: Draws, size: int, side: int, taps: int) -> tuple[Rows, NDArray[np.float32]]:
    """Returns the stored pixels under each of `size` new ones along one axis, and their weights, as [N, size, taps]."""
    start, length = starts[:, None, None], lengths[:, None, None]
    width = np.maximum(length / size, 1)
    centers = start + length * (np.arange(size)[:, None] + 0.5) / size
    low = np.maximum(np.minimum(centers - width / 2, start + length - width), start)
    places = np.floor(low) + np.arange(taps)
    weights = (np.minimum(low + width, places + 1) - np.maximum(low, places)).clip(min=0) / width
    return places.clip(max=side - 1).astype(np.int64), weights.astype(np.float32)


def _mix_lines(images: Tensor, lines: Rows, weights: NDArray[np.float32]) -> Tensor:
    """Makes each new line a weighted sum of its image's `lines`. `embedding_bag` does that in one pass."""
    count, size, taps = lines.shape
    lines = lines + images.shape[1] * np.arange(count)[:, None, None]
    bags, shares = (to_device(array.reshape(-1, taps), images.device) for array in (lines, weights))
    return embedding_bag(bags, images.flatten(0, 1), mode="sum", per_sample_weights=shares).view(count, size, -1)


def _apply_chosen(images: Tensor, operations: Sequence[Operation], chosen: Rows, magnitudes: Draws) -> None:
    """Applies to each image, in place, the operation that it has `chosen`."""
    order = chosen.argsort()
    counts = np.bincount(chosen, minlength=len(operations)).tolist()
    groups = to_device(order, images.device).split(counts)
    levels = to_device(magnitudes[order].astype(np.float32), images.device).view(-1, 1, 1, 1).split(counts)
    for operation, group, level in zip(operations, groups, levels, strict=True):
        if len(group):
            images.index_copy_(0, group, operation(images.index_select(0, group), level))
