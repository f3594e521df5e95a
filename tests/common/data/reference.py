"""FixMatch's views by PIL, one image at a time, which the batched ones are compared and raced with."""

import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from lowland.common.data.operations import GRAY, OPERATIONS
from lowland.data.images import Pixels


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=_gray(image))


def _gray(image: Image.Image) -> tuple[int, ...]:
    return (GRAY,) * len(image.getbands())


PIL_OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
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


def pil_shift(pixels: Pixels) -> Pixels:
    """Mirrors a square image at random, and shifts it by up to an eighth of its side."""
    side, most = len(pixels), len(pixels) // 8
    padded = np.pad(pixels, ((most, most), (most, most), (0, 0)), mode="reflect")
    top, left = random.randint(0, 2 * most), random.randint(0, 2 * most)
    view = padded[top : top + side, left : left + side]
    return view[:, ::-1] if random.random() < 0.5 else view


def pil_rand_augment(pixels: Pixels) -> Pixels:
    """Applies two operations and a cutout to a color image."""
    image = Image.fromarray(pixels)
    for name in random.choices(list(PIL_OPERATIONS), k=2):
        low, high, _ = OPERATIONS[name]
        image = PIL_OPERATIONS[name](image, random.uniform(low, high))
    side = round(random.uniform(0, 0.5) * min(image.size))
    top, left = random.randrange(image.height) - side // 2, random.randrange(image.width) - side // 2
    view = np.array(image)
    view[max(top, 0) : top + side, max(left, 0) : left + side] = GRAY
    return view
