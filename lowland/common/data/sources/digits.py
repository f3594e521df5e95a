"""The built-in digits: 5,000 images of MNIST. See `digits.md` beside this file for their credit and license."""

from functools import cache
from importlib.resources import files

import numpy as np

from lowland.common.data.images import Arrays, Pixels, Rows
from lowland.common.data.sources.base import Categories, Source, SourceSplit
from lowland.common.data.sources.mnist import DIGITS, ROTATIONS, rotated

TRAINING_IMAGES = 4000


@cache
def digits() -> Source:
    pixels, labels = _stored()
    splits = {"train": slice(TRAINING_IMAGES), "test": slice(TRAINING_IMAGES, None)}
    return {
        name: SourceSplit(Arrays(pixels[rows]), Categories(labels[rows], DIGITS), gray=True)
        for name, rows in splits.items()
    }


@cache
def rotated_digits() -> Source:
    """Turns each digit by one of the angles, which is its domain."""
    pixels, labels = _stored()
    return rotated(pixels, labels, np.arange(len(labels)) // len(DIGITS) % len(ROTATIONS))


BUILT_IN = {"digits": digits, "rotated-digits": rotated_digits}


def _stored() -> tuple[Pixels, Rows]:
    """The rows run 0, 1, ... 9, 0, 1, ..., so every slice is balanced."""
    with files(__package__).joinpath("digits.npz").open("rb") as file, np.load(file) as arrays:
        return arrays["pixels"], arrays["labels"].astype(np.int64)
