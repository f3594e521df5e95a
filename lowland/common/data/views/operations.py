"""FixMatch's and DomainBed's operations on a batch of bytes shaped [N, H, W, C], with a magnitude for each image.

They give what PIL and albumentations give. An image's result never depends on the others in its batch.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

GRAY = 127
CROP_AREA, JITTER, GRAY_CHANCE = 0.7, 0.3, 0.1  # DomainBed's
ASPECTS = 3 / 4, 4 / 3  # of a random crop, over that of the model's size

# The range of each operation's magnitude.
MAGNITUDES = {
    "identity": (0, 0),
    "autocontrast": (0, 0),
    "equalize": (0, 0),
    "brightness": (0.05, 0.95),
    "color": (0.05, 0.95),
    "contrast": (0.05, 0.95),
    "sharpness": (0.05, 0.95),
    "posterize": (4, 9),
    "solarize": (0, 1),
    "rotate": (-30, 30),
    "shear_x": (-0.3, 0.3),
    "shear_y": (-0.3, 0.3),
    "translate_x": (-0.3, 0.3),
    "translate_y": (-0.3, 0.3),
}


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """A copy that never waits for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def apply(name: str, pixels: Tensor, magnitudes: Tensor) -> Tensor:
    return _OPERATIONS[name](pixels, magnitudes.view(-1, 1, 1, 1))


def pick(pixels: Tensor, places: Tensor) -> Tensor:
    """The pixels at `places`, which count through all of them in order."""
    return pixels.flatten(0, -2).index_select(0, places.flatten()).view(*places.shape, -1)


def _autocontrast(pixels: Tensor, _: Tensor) -> Tensor:
    low, high = (end[:, None, None] for end in pixels.flatten(1, 2).transpose(1, 2).contiguous().aminmax(dim=2))
    flat = low == high
    return ((pixels - low * ~flat) * 255.0 / (high - low).masked_fill(flat, 255)).byte()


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
    if pixels.shape[3] == 1:
        return pixels.float()
    red, green, blue = pixels.int().split(1, dim=3)
    return ((19595 * red + 38470 * green + 7471 * blue + 2**15) >> 16).float()


def _contrast(pixels: Tensor, factor: Tensor) -> Tensor:
    return _blend((_luminance(pixels).mean((1, 2), keepdim=True) + 0.5).floor(), pixels, factor)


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
    return pixels ^ (pixels >= (256 * level).short()).byte() * 255


def _warp(pixels: Tensor, source: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """Each pixel becomes the one at `source` of its center's x and y, or gray where that is outside."""
    count, height, width = pixels.shape[:3]
    centers = torch.arange(max(height, width), device=pixels.device) + 0.5
    framed = torch.nn.functional.pad(pixels, (0, 0, 1, 1, 1, 1), value=GRAY)
    x, y = source(centers[:width].view(-1, 1), centers[:height].view(-1, 1, 1))
    x, y = (x + 1).clamp(0, width + 1).int(), (y + 1).clamp(0, height + 1).int()
    images = torch.arange(count, dtype=torch.int32, device=pixels.device).view(-1, 1, 1, 1)
    return pick(framed, ((images * (height + 2) + y) * (width + 2) + x)[..., 0])


def _rotate(pixels: Tensor, degrees: Tensor) -> Tensor:
    radians = degrees.double().deg2rad()  # in fp32, a CPU's sine can depend on the place in the batch
    cos, sin, y0, x0 = radians.cos().float(), radians.sin().float(), pixels.shape[1] / 2, pixels.shape[2] / 2
    return _warp(pixels, lambda x, y: (cos * (x - x0) - sin * (y - y0) + x0, sin * (x - x0) + cos * (y - y0) + y0))


def _jitter(dull: Tensor, pixels: Tensor, change: Tensor, rounding: float = 0) -> Tensor:
    return (dull + rounding + (1 + change) * (pixels - dull)).clamp(0, 255).byte()


def _mean_luminance(pixels: Tensor) -> Tensor:
    return _luminance(pixels).sum((1, 2), keepdim=True, dtype=torch.int64) / pixels.shape[1:3].numel()  # an exact sum


def _hue(pixels: Tensor, turn: Tensor) -> Tensor:
    """Turns each color by this share of the circle, and keeps its largest and its smallest channel."""
    if pixels.shape[3] == 1:
        return pixels
    colors = pixels.float()
    low, high = colors.aminmax(dim=3, keepdim=True)
    (red, green, blue), chroma = colors.split(1, dim=3), high - low
    of_others = torch.where(high == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(high == red, green - blue, of_others) / chroma.clamp(min=1) + 6 * turn
    places = (sixths + torch.arange(5, 0, -2, device=pixels.device)) % 6
    return (high + 0.5 - chroma * (2 - (places - 2).abs()).clamp(0, 1)).byte()


_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "identity": lambda pixels, _: pixels,
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "brightness": lambda pixels, factor: (factor * pixels).byte(),
    "color": lambda pixels, factor: _blend(_luminance(pixels), pixels, factor),
    "contrast": _contrast,
    "sharpness": _sharpness,
    "posterize": _posterize,
    "solarize": _solarize,
    "rotate": _rotate,
    "shear_x": lambda pixels, slope: _warp(pixels, lambda x, y: (x + slope * y, y)),
    "shear_y": lambda pixels, slope: _warp(pixels, lambda x, y: (x, y + slope * x)),
    "translate_x": lambda pixels, share: _warp(pixels, lambda x, y: (x + share * pixels.shape[2], y)),
    "translate_y": lambda pixels, share: _warp(pixels, lambda x, y: (x, y + share * pixels.shape[1])),
    "jitter_brightness": lambda pixels, change: ((1 + change) * pixels).clamp(max=255).byte(),
    "jitter_contrast": lambda pixels, change: _jitter(_mean_luminance(pixels), pixels, change),
    "jitter_saturation": lambda pixels, change: _jitter(_luminance(pixels), pixels, change, rounding=0.5),
    "jitter_hue": _hue,
    "gray": lambda pixels, _: _luminance(pixels).byte().expand_as(pixels),
}
