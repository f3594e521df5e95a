"""What every image goes through on its way into a model, in training and after it."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lowland.common.data.images import Pixels


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one image, as the model takes it."""
        return self.channels, self.size, self.size

    @property
    def bytes(self) -> int:
        """Of one image's pixels."""
        return self.size**2 * self.channels

    def pixels(self, image: Image.Image, resize: bool = True) -> Pixels:
        """The image as [H, W, C], squashed to the model's square if `resize`."""
        image = image.convert("L" if self.channels == 1 else "RGB")
        if resize and image.size != (self.size, self.size):
            image = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))

    def inputs(self, pixels: Tensor, device: torch.device) -> Tensor:
        """Normalized [N, C, H, W] floats on `device`, from [N, H, W, C] bytes, which are four times less to copy."""
        mean, std = _on_device(self.mean, device), _on_device(self.std, device)
        images = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous()
        return (images / 255 - mean) / std


@cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device).view(-1, 1, 1)
