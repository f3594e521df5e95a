"""Writes the pictures of docs/example.md: `python scripts/example_photos.py FASHION_MNIST OUT`.

FASHION_MNIST is a folder of that set's four .gz files.
OUT/heap has no labels, and OUT/later has a folder for each class.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lowland.data.sources.arrays import from_torchvision
from lowland.data.sources.base import SourceSplit

CLASSES = {0: "t-shirt", 1: "trousers", 3: "dress", 4: "coat", 5: "sandal", 7: "sneaker", 8: "bag", 9: "boot"}
IN_HEAP, LATER = 1000, 400


def pictures(split: SourceSplit, count: int) -> list[tuple[Image.Image, str]]:
    """Returns the split's first pictures of those classes, dark on white, each with its class."""
    labels = split.labels.indices
    rows = np.flatnonzero(np.isin(labels, list(CLASSES)))[:count]
    return [(ImageOps.invert(split.images.open(row).convert("L")), CLASSES[labels[row]]) for row in rows]


def main(folder: Path, out: Path) -> None:
    if not (source := from_torchvision(folder)):
        sys.exit(f"{folder} does not hold the files of Fashion-MNIST.")
    for name in ("heap", *(f"later/{each}" for each in CLASSES.values())):
        (out / name).mkdir(parents=True)
    for number, (picture, _) in enumerate(pictures(source["train"], IN_HEAP)):
        picture.save(out / "heap" / f"{number}.png")
    for number, (picture, name) in enumerate(pictures(source["test"], LATER)):
        picture.save(out / "later" / name / f"{number}.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
