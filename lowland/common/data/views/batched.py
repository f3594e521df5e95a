"""Views of many images at once, on any device.

All draws are made on the host. So it knows which images get which operation, and never has to ask the device.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.preprocessing import Size, sides
from lowland.common.data.views import operations
from lowland.common.data.views.operations import (
    ASPECTS,
    CROP_AREA,
    GRAY,
    GRAY_CHANCE,
    JITTER,
    MAGNITUDES,
    pick,
    to_device,
)

Draws: TypeAlias = NDArray[np.float64]
"""Uniform numbers, a row for each image."""

ATTEMPTS = 10
CROP_DRAWS = 2 * ATTEMPTS + 3
JITTERS = "jitter_brightness", "jitter_contrast", "jitter_saturation", "jitter_hue"
JITTER_DRAWS = 2 * len(JITTERS) + 1
MOST_SHRINKING = 2  # to the longer side


def shifted(store: Tensor, rows: Rows, draws: Draws, flip: bool) -> Tensor:
    """The weak views of `rows`: a mirror at random, and a shift of up to an eighth of the side with reflection."""
    height, width = store.shape[1:3]
    y, x = _shifted_places(height, draws[:, :1]), _shifted_places(width, draws[:, 1:2])
    x = np.where(flip & (draws[:, 2:] < 0.5), width - 1 - x, x)
    places = np.concatenate([(rows[:, None] * height + y) * width, x], axis=1).astype(np.int32)
    lines, columns = to_device(places, store.device).split([height, width], dim=1)
    return pick(store, lines[:, :, None] + columns[:, None, :])


def operated(pixels: Tensor, draws: Draws) -> Tensor:
    """Applies, in place, an operation for each pair of draws: its choice and its magnitude."""
    low, high = np.array(list(MAGNITUDES.values())).T
    for choice, level in zip(draws.T[::2], draws.T[1::2], strict=True):
        chosen = (choice * len(MAGNITUDES)).astype(np.int64)
        _apply_chosen(pixels, list(MAGNITUDES), chosen, low[chosen] + level * (high - low)[chosen])
    return pixels


def cut_out(pixels: Tensor, draws: Draws) -> Tensor:
    """Paints, in place, a gray square of up to half the shorter side."""
    height, width, channels = pixels.shape[1:]
    side = np.rint(draws[:, :1] * min(height, width) / 2)

    def inside(length: int, draws: Draws) -> NDArray[np.bool_]:
        first = np.floor(draws * length) - side // 2
        return (first <= np.arange(length)) & (np.arange(length) < first + side)

    masks = inside(height, draws[:, 1:2]), inside(width, draws[:, 2:]).repeat(channels, 1)
    lines, columns = (to_device(mask, pixels.device) for mask in masks)
    pixels.flatten(2).masked_fill_(lines[:, :, None] & columns[:, None, :], GRAY)
    return pixels


def cropped(store: Tensor, rows: Rows, sizes: Rows, draws: Draws, flip: bool, size: Size) -> Tensor:
    """Random crops, resized and mirrored. `sizes` are the images' own, from which `store` may have shrunk them."""
    starts, lengths = crop_boxes(sizes, draws[:, :-1], sides(size)[1] / sides(size)[0])
    kept = np.minimum(sizes, store.shape[1]) / sizes
    return resized(store, rows, starts * kept, lengths * kept, flip & (draws[:, -1] < 0.5), size)


def crop_boxes(sizes: Rows, draws: Draws, aspect: float = 1) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The top and left, and the height and width, of the first attempt that fits, or else of a central crop."""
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


def resized(
    store: Tensor, rows: Rows, starts: Draws, lengths: Draws, mirrored: NDArray[np.bool_], size: Size
) -> Tensor:
    """Each pixel is the mean of the area that it covers, or of one pixel's if that is more, which is bilinear."""
    (count, side, channels), (height, width) = (len(rows), *store.shape[2:]), sides(size)
    taps = math.ceil(MOST_SHRINKING * max(height, width) / min(height, width)) + 1
    lines, of_lines = _covered(starts[:, :1], lengths[:, :1], height, side, taps)
    columns, of_columns = _covered(starts[:, 1:], lengths[:, 1:], width, side, taps)
    columns[:, mirrored], of_columns[:, mirrored] = columns[:, mirrored, ::-1], of_columns[:, mirrored, ::-1]
    places, weights = (
        to_device(np.concatenate(pair, axis=2), store.device).split([height, width], dim=2)
        for pair in ((lines + rows[:, None] * side, columns), (of_lines, of_columns))
    )

    tall = store.new_zeros(count, height, side, channels, dtype=torch.float32)
    for taken, weight in zip(places[0], weights[0], strict=True):
        tall.addcmul_(store.flatten(0, 1)[taken], weight[:, :, None, None])
    whole = tall.new_full((count, height, width, channels), 0.5)  # so that the cast rounds
    for taken, weight in zip(places[1], weights[1], strict=True):
        whole.addcmul_(tall.gather(2, taken[:, None, :, None].expand_as(whole)), weight[:, None, :, None])
    return whole.byte()


def jittered(pixels: Tensor, draws: Draws) -> Tensor:
    """Changes, in place, the brightness, contrast, saturation and hue in a random order, and turns some images gray."""
    of_order, of_level, of_gray = np.split(draws, [len(JITTERS), 2 * len(JITTERS)], axis=1)
    changes = JITTER * (2 * of_level - 1)
    for chosen in of_order.argsort(1).T:
        _apply_chosen(pixels, JITTERS, chosen, changes[np.arange(len(chosen)), chosen])
    _apply_chosen(pixels, ["gray"], (of_gray[:, 0] >= GRAY_CHANCE).astype(np.int64), of_gray[:, 0])
    return pixels


def _shifted_places(length: int, draws: Draws) -> Rows:
    most, last = length // 8, length - 1
    return last - abs(last - abs(np.arange(length) + (draws * (2 * most + 1)).astype(np.int64) - most))


def _covered(starts: Draws, lengths: Draws, size: int, side: int, taps: int) -> tuple[Rows, NDArray[np.float32]]:
    """Along one axis, the stored pixels under each of `size` new ones, and their weights, as [taps, N, size]."""
    start, length = starts.astype(np.float32), lengths.astype(np.float32)
    width, centers = np.maximum(length / size, 1), (np.arange(size, dtype=np.float32) + 0.5) / size
    low = np.maximum(np.minimum(start + length * centers - width / 2, start + length - width), start)
    places = np.floor(low) + np.arange(taps, dtype=np.float32)[:, None, None]
    weights = (np.minimum(low + width, places + 1) - np.maximum(low, places)).clip(min=0) / width
    return places.clip(max=side - 1).astype(np.int64), weights


def _apply_chosen(pixels: Tensor, names: Sequence[str], chosen: Rows, magnitudes: Draws) -> None:
    """Each image gets the operation that it has `chosen`, or none if that is past the last."""
    order, counts = chosen.argsort(), np.bincount(chosen, minlength=len(names)).tolist()
    groups = (to_device(array, pixels.device).split(counts) for array in (order, magnitudes[order].astype(np.float32)))
    for name, members, magnitude in zip(names, *groups, strict=False):
        if len(members):
            pixels.index_copy_(0, members, operations.apply(name, pixels.index_select(0, members), magnitude))
