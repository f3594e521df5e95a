"""What every image goes through on its way into a model, in training and after it."""

import math
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lowland.common.data.images import Pixels

Size: TypeAlias = int | tuple[int, int]
"""The side of a square, or a height and a width."""


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


@dataclass(frozen=True)
class Preprocessing:
    size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]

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

    def pixels(self, image: Image.Image, resize: bool = True) -> Pixels:
        """The image as [H, W, C], squashed to the model's size if `resize`."""
        image = image.convert("L" if self.channels == 1 else "RGB")
        if resize and (image.height, image.width) != sides(self.size):
            image = image.resize(sides(self.size)[::-1], Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))

    def inputs(self, pixels: Tensor, device: torch.device) -> Tensor:
        """Normalized [N, C, H, W] floats on `device`, from [N, H, W, C] bytes, which are four times less to copy."""
        mean, std = _on_device(self.mean, device), _on_device(self.std, device)
        images = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous()
        return (images / 255 - mean) / std


@cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device).view(-1, 1, 1)
