"""The built-in digits, and DomainBed's RotatedMNIST and ColoredMNIST (Gulrajani and Lopez-Paz, arXiv 2007.01434).

The built-in ones are 5,000 images of MNIST. See `digits.md` beside this file for their credit and license.
"""

from functools import cache
from importlib.resources import files

import numpy as np
from PIL import Image

from lowland.data.decoding import fault_of
from lowland.data.images import UNKNOWN, Arrays, Pixels, Rows
from lowland.data.sources.base import Categories, Source, SourceSplit
from lowland.utils.messages import InputError, some

DIGITS, SIZE = [str(digit) for digit in range(10)], (28, 28)
ROTATIONS = (0, 15, 30, 45, 60, 75)
LABEL_NOISE = 0.25
COLOR_NOISE = {"+90%": 0.1, "+80%": 0.2, "-90%": 0.9}
"""By domain, how often the color is that of the other label."""
TRAINING_IMAGES = 4000


def made_from(mnist: Source, name: str, location: str) -> Source:
    """Shuffles all digits, and deals them to the domains in turn. Every copy of MNIST gives the same set."""
    pixels, digits = _all_digits(mnist, name, location)
    random = np.random.RandomState(0)
    by_content = sorted(range(len(pixels)), key=lambda row: (pixels[row].tobytes(), digits[row]))
    order = random.permutation(by_content)
    if name == "RotatedMNIST":
        return rotated(pixels[order], digits[order], np.arange(len(order)) % len(ROTATIONS))
    return _colored(pixels[order], digits[order], np.arange(len(order)) % len(COLOR_NOISE), random)


def rotated(pixels: Pixels, digits: Rows, domains: Rows) -> Source:
    """Turns each digit by the angle of its domain."""
    turned = [
        np.asarray(Image.fromarray(image).rotate(ROTATIONS[domain], Image.Resampling.BILINEAR))
        for image, domain in zip(pixels, domains, strict=True)
    ]
    angles = Categories(domains, [str(degrees) for degrees in ROTATIONS])
    return {"train": SourceSplit(Arrays(np.stack(turned)), Categories(digits, DIGITS), angles, gray=True)}


def _colored(pixels: Pixels, digits: Rows, domains: Rows, random: np.random.RandomState) -> Source:
    """Labels each digit by whether it is under 5, with noise, and draws it in red or green."""
    labels = (digits < 5) ^ (random.random(len(digits)) < LABEL_NOISE)
    colors = labels ^ (random.random(len(digits)) < np.array(list(COLOR_NOISE.values()))[domains])
    images = np.zeros((*pixels.shape, 3), np.uint8)
    images[np.arange(len(images)), :, :, colors.astype(int)] = pixels
    classes = Categories(labels.astype(np.int64), ["5 to 9", "under 5"])
    return {"train": SourceSplit(Arrays(images), classes, Categories(domains, list(COLOR_NOISE)))}


def _all_digits(mnist: Source, name: str, location: str) -> tuple[Pixels, Rows]:
    pixels = []
    for split in mnist.values():
        if sorted(classes := split.labels.used()) != DIGITS or UNKNOWN in split.labels.indices:
            raise InputError(
                f"{name} is made from MNIST, where each image has one of the classes 0 to 9. "
                f"The classes of {location} are {some(classes, 10) or 'missing'}. Name MNIST in data.source."
            )
        for row in range(len(split.images)):
            where = split.images.name(row) or f"row {row} of {location}"
            try:
                image = split.images.open(row)
            except Exception as error:  # a decoder may raise anything at a damaged file
                raise InputError(f"Cannot read {where} ({fault_of(error)}). Repair it, or remove it.") from error
            if image.size != SIZE:
                raise InputError(f"{name} is made from MNIST's images of 28 by 28 pixels, and {where} is none.")
            pixels.append(np.asarray(image.convert("L")))
    return np.stack(pixels), np.concatenate([split.labels.numbered_as(DIGITS) for split in mnist.values()])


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
