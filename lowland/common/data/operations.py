"""FixMatch's and DomainBed's operations on a batch of images, with a magnitude for each, shaped [N, 1, 1, 1].

They give what PIL and albumentations give, to rounding. An image's result never depends on the others in its batch.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Operation: TypeAlias = Callable[[Tensor, Tensor], Tensor]

GRAY = 127


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copies the array without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def pick(pixels: Tensor, places: Tensor) -> Tensor:
    """Returns the pixels at `places`, which count through all of them in order."""
    return pixels.flatten(0, -2).index_select(0, places.flatten()).view(*places.shape, -1)


def grayscale(planes: Tensor) -> Tensor:
    """Returns the luminance of [N, C, H, W] images as floats, weighted and rounded as PIL's is."""
    if planes.shape[1] == 1:
        return planes.float()
    red, green, blue = planes.float().split(1, dim=1)
    return (19595 * red).add_(38470 * green).add_(7471 * blue).div_(2**16).add_(0.5).floor_()


def _autocontrast(pixels: Tensor, _: Tensor) -> Tensor:
    planes = pixels.permute(0, 3, 1, 2).contiguous()
    low, high = planes.amin((2, 3))[:, None, None], planes.amax((2, 3))[:, None, None]
    flat = low == high  # such a channel stays as it is
    return ((pixels - low.masked_fill(flat, 0)) * 255.0 / (high - low).masked_fill(flat, 255)).byte()


def _equalize(pixels: Tensor, _: Tensor) -> Tensor:
    levels = pixels.flatten(1, 2).transpose(1, 2).contiguous().long()
    counts = levels.new_zeros(*levels.shape[:2], 256)
    counts.scatter_add_(2, levels, levels.new_ones(()).expand_as(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((step // 2 + counts.cumsum(2) - counts) // step.clamp(min=1)).clamp(max=255)
    table = torch.where(step > 0, table, torch.arange(256, device=pixels.device))
    return table.byte().gather(2, levels).transpose(1, 2).reshape(pixels.shape)


def _blend(dull: Tensor, pixels: Tensor, factor: Tensor) -> Tensor:
    return (dull + factor * (pixels - dull)).byte()


def _luminance(pixels: Tensor) -> Tensor:
    return grayscale(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _mean(grays: Tensor) -> Tensor:
    """Averages each image's whole numbers in fp64, where their sum is the same in any order."""
    return grays.mean((1, 2, 3), keepdim=True, dtype=torch.float64).float()


def _sharpness(pixels: Tensor, factor: Tensor) -> Tensor:
    smooth = pixels.float()
    rows = smooth[:, :-2] + smooth[:, 1:-1] + smooth[:, 2:]
    around = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    smooth[:, 1:-1, 1:-1] = ((around + 4 * smooth[:, 1:-1, 1:-1]) / 13 + 0.5).floor()
    return _blend(smooth, pixels, factor)


def _posterize(pixels: Tensor, bits: Tensor) -> Tensor:
    dropped = 8 - bits.byte().clamp(max=8)
    return pixels >> dropped << dropped


def _solarize(pixels: Tensor, level: Tensor) -> Tensor:
    bright = pixels >= (256 * level).short()
    return pixels ^ (255 * bright.byte())  # inverts them, in a fraction of the time of `where`


def _warp(pixels: Tensor, source: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """Replaces each pixel by the one at `source` of its center's x and y, or by gray where that is outside."""
    count, height, width = pixels.shape[:3]
    centers = torch.arange(max(height, width), device=pixels.device) + 0.5
    framed = torch.nn.functional.pad(pixels, (0, 0, 1, 1, 1, 1), value=GRAY)
    x, y = source(centers[:width].view(-1, 1), centers[:height].view(-1, 1, 1))
    x, y = (x + 1).clamp(0, width + 1).int(), (y + 1).clamp(0, height + 1).int()
    images = torch.arange(count, dtype=torch.int32, device=pixels.device).view(-1, 1, 1, 1)
    return pick(framed, ((images * (height + 2) + y) * (width + 2) + x)[..., 0])


def _rotate(pixels: Tensor, degrees: Tensor) -> Tensor:
    radians = degrees.double().deg2rad()  # in fp32, a CPU's sine can depend on the place in the batch
    cos, sin = radians.cos().float(), radians.sin().float()
    y0, x0 = pixels.shape[1] / 2, pixels.shape[2] / 2
    return _warp(pixels, lambda x, y: (cos * (x - x0) - sin * (y - y0) + x0, sin * (x - x0) + cos * (y - y0) + y0))


# FixMatch's operations on [N, H, W, C] bytes, each after its least and its greatest magnitude.
OPERATIONS: dict[str, tuple[float, float, Operation]] = {
    "identity": (0, 0, lambda pixels, _: pixels),
    "autocontrast": (0, 0, _autocontrast),
    "equalize": (0, 0, _equalize),
    "brightness": (0.05, 0.95, lambda pixels, factor: (factor * pixels).byte()),
    "color": (0.05, 0.95, lambda pixels, factor: _blend(_luminance(pixels), pixels, factor)),
    "contrast": (0.05, 0.95, lambda pixels, factor: _blend((_mean(_luminance(pixels)) + 0.5).floor(), pixels, factor)),
    "sharpness": (0.05, 0.95, _sharpness),
    "posterize": (4, 9, _posterize),
    "solarize": (0, 1, _solarize),
    "rotate": (-30, 30, _rotate),
    "shear_x": (-0.3, 0.3, lambda pixels, slope: _warp(pixels, lambda x, y: (x + slope * y, y))),
    "shear_y": (-0.3, 0.3, lambda pixels, slope: _warp(pixels, lambda x, y: (x, y + slope * x))),
    "translate_x": (-0.3, 0.3, lambda pixels, share: _warp(pixels, lambda x, y: (x + share * pixels.shape[2], y))),
    "translate_y": (-0.3, 0.3, lambda pixels, share: _warp(pixels, lambda x, y: (x, y + share * pixels.shape[1]))),
}


def _stretch(planes: Tensor, around: Tensor, change: Tensor) -> Tensor:
    return (planes - around).mul_(1 + change).add_(around).clamp_(0, 255)


def _hue(planes: Tensor, turn: Tensor) -> Tensor:
    """Turns each color by this share of the circle, and keeps its largest and its smallest channel."""
    if planes.shape[1] == 1:
        return planes
    red, green, blue = planes.split(1, dim=1)
    low = planes.amin(1, keepdim=True)
    chroma = planes.amax(1, keepdim=True) - low
    # The usual six cases in one formula, since `where` is slow on a CPU.
    from_red = (chroma - red + green + blue - low) / (6 * chroma).clamp_(min=1e-3)
    hue = from_red.copysign(green - blue) + turn
    from_primaries = hue - torch.arange(3, device=planes.device).view(3, 1, 1) / 3
    distances = from_primaries.sub_(from_primaries.round()).abs_()
    # A channel is full within a sixth of the circle from its primary, and empty beyond a third.
    return distances.mul_(-6).add_(2).clamp_(0, 1).mul_(chroma).add_(low)


# DomainBed's operations, on [N, C, H, W] floats from 0 to 255. A CPU is several times faster on those than on bytes.
JITTERS: dict[str, Operation] = {
    "brightness": lambda planes, change: (planes * (1 + change)).clamp_(max=255),
    "contrast": lambda planes, change: _stretch(planes, _mean(grayscale(planes)), change),
    "saturation": lambda planes, change: _stretch(planes, grayscale(planes), change),
    "hue": _hue,
}
