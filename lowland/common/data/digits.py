"""The built-in digits: 5,000 images of MNIST. See `digits.md` beside this file for their credit and license."""

from importlib.resources import files

import numpy as np

from lowland.common.data.images import Arrays, Pixels, Rows, Shelf, Source

CLASSES = [str(digit) for digit in range(10)]
TRAINING_IMAGES = 4000


def digits() -> Source:
    pixels, labels = _stored()
    parts = {"train": slice(TRAINING_IMAGES), "test": slice(TRAINING_IMAGES, None)}
    return {name: Shelf(Arrays(pixels[rows]), labels[rows], CLASSES, gray=True) for name, rows in parts.items()}


def _stored() -> tuple[Pixels, Rows]:
    """The rows run 0, 1, ... 9, 0, 1, ..., so every slice is balanced."""
    with files(__package__).joinpath("digits.npz").open("rb") as file, np.load(file) as arrays:
        return arrays["pixels"], arrays["labels"].astype(np.int64)
