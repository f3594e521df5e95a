"""What every image goes through on its way into a model, in training and after it."""

import math
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lowland.data.images import Pixels

Size: TypeAlias = int | tuple[int, int]
"""The side of a square, or a height and a width."""
Resize: TypeAlias = Literal["squash", "crop", "pad"]
INTERPOLATION = {"squash": "bilinear", "crop": "bicubic", "pad": "bicubic"}


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def to_image(pixels: Pixels) -> Image.Image:
    """Turns [H, W, C] bytes into an image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


@dataclass(frozen=True)
class Preprocessing:
    size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: Resize = field(default="squash", repr=False)  # a checkpoint knows its trunk by a hash of the repr

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one image, as the model takes it."""
        return self.channels, *sides(self.size)

    @property
    def bytes(self) -> int:
        """Of one image's pixels."""
        return math.prod(self.shape)

    @property
    def longer_side(self) -> int:
        return max(sides(self.size))

    @property
    def pad_color(self) -> tuple[int, ...]:
        """The mean color, which the model sees as zero."""
        return tuple(round(255 * value) for value in self.mean)

    def pixels(self, image: Image.Image, resize: bool = True) -> Pixels:
        """Returns the image as [H, W, C], at the model's size if `resize`."""
        image, size = image.convert("L" if self.channels == 1 else "RGB"), sides(self.size)[::-1]
        if resize and image.size != size:
            if self.resize == "squash":
                image = image.resize(size, Image.Resampling.BILINEAR)
            else:
                image = _cropped(image, *size) if self.resize == "crop" else _padded(image, *size, self.pad_color)
        return np.atleast_3d(np.asarray(image))

    def inputs(self, pixels: Tensor, device: torch.device) -> Tensor:
        """Normalized [N, C, H, W] floats on `device`, from [N, H, W, C] bytes, which are four times less to copy."""
        mean, std = _on_device(self.mean, device), _on_device(self.std, device)
        images = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous()
        return (images / 255 - mean) / std


def _cropped(image: Image.Image, width: int, height: int) -> Image.Image:
    """Scales the image until it covers this size, and keeps the middle."""
    rounded = math.floor if width == height else round  # as torchvision, open_clip and timm do
    whole_width = max(width, rounded(height * image.width / image.height))
    whole_height = max(height, rounded(width * image.height / image.width))
    left, top = round((whole_width - width) / 2), round((whole_height - height) / 2)
    xs = [x * image.width / whole_width for x in (left, left + width)]
    ys = [y * image.height / whole_height for y in (top, top + height)]
    return image.resize((width, height), Image.Resampling.BICUBIC, box=(xs[0], ys[0], xs[1], ys[1]))


def _padded(image: Image.Image, width: int, height: int, color: tuple[int, ...]) -> Image.Image:
    """Scales the image until it fits into this size, and fills the rest."""
    factor = max(image.width / width, image.height / height)
    inner_width, inner_height = (max(1, round(side / factor)) for side in image.size)
    padded = Image.new(image.mode, (width, height), color)
    inner = image.resize((inner_width, inner_height), Image.Resampling.BICUBIC)
    padded.paste(inner, ((width - inner_width) // 2, (height - inner_height) // 2))
    return padded


@cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device).view(-1, 1, 1)
