"""Writes the pictures of docs/example.md: `python scripts/example_photos.py FASHION_MNIST OUT`.

FASHION_MNIST is a folder of that set's four .gz files.
OUT/heap has no labels, and OUT/later has a folder for each class.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = {0: "t-shirt", 1: "trousers", 3: "dress", 4: "coat", 5: "sandal", 7: "sneaker", 8: "bag", 9: "boot"}
IN_HEAP, LATER = 1000, 400


def pictures(folder: Path, split: str, count: int) -> list[tuple[Image.Image, str]]:
    """Returns the split's first pictures of those classes, dark on white, each with its class."""
    pixels = np.frombuffer(gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes()), "u1", offset=16)
    labels = np.frombuffer(gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes()), "u1", offset=8)
    rows = np.flatnonzero(np.isin(labels, list(CLASSES)))[:count]
    return [(Image.fromarray(255 - pixels.reshape(-1, 28, 28)[row]), CLASSES[labels[row]]) for row in rows]


def main(source: Path, out: Path) -> None:
    for name in ("heap", *(f"later/{each}" for each in CLASSES.values())):
        (out / name).mkdir(parents=True)
    for number, (picture, _) in enumerate(pictures(source, "train", IN_HEAP)):
        picture.save(out / "heap" / f"{number}.png")
    for number, (picture, name) in enumerate(pictures(source, "t10k", LATER)):
        picture.save(out / "later" / name / f"{number}.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
