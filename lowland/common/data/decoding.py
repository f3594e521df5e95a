"""From an image file, as people keep them, to upright 8-bit pixels."""

import warnings
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from lowland.common.utils.errors import InputError

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
MAX_PIXELS = 175_000_000


def decode(file: IO[bytes], at_least: int | None = None) -> Image.Image:
    """Given `at_least`, a JPEG may come out smaller, down to that side, which is several times faster."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            image = Image.open(file, formats=FORMATS)
        except Image.UnidentifiedImageError:
            raise ValueError("not a JPEG, PNG, WebP, BMP, TIFF, GIF or PPM image") from None
        except Image.DecompressionBombError:
            raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels") from None
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels")
        if at_least:
            image.draft(None, (at_least, at_least))
        return plain(image)


def plain(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit gray or RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point, so black and white are not defined")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them
        return Image.fromarray(np.round(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def open_image(image: str | PathLike[str] | Image.Image | np.ndarray | Tensor) -> Image.Image:
    if isinstance(image, Tensor):
        if image.ndim not in (2, 3) or (image.ndim == 3 and len(image) not in (1, 3)):
            raise InputError(f"An image tensor is [C, H, W] with 1 or 3 channels, not {list(image.shape)}.")
        if image.is_floating_point():
            if not (image.min() >= 0 and image.max() <= 1):
                raise InputError("An image tensor holds bytes, or floats from 0 to 1. Drop Normalize: Lowland does it.")
            image = (255 * image).round().byte()
        image = (image.permute(1, 2, 0) if image.ndim == 3 else image).cpu().numpy()
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8:
            raise InputError(f"An image array must hold bytes (uint8), not {image.dtype}.")
        if image.ndim < 2 or image.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
            raise InputError(f"An image array is [H, W] or [H, W, C], not {list(image.shape)}.")
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    if isinstance(image, Image.Image):
        return plain(image)
    if not isinstance(image, str | PathLike):
        raise InputError(f"An image is a path, a PIL image, an array or a tensor, not a {type(image).__name__}.")
    path = Path(image)
    try:
        return decode(BytesIO(path.read_bytes()))
    except Exception as error:  # a decoder may raise anything at a damaged file
        raise InputError(f"Cannot read {path} ({fault_of(error)}).") from error


def fault_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
