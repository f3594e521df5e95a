"""All of a run's images in one numbered table, whichever sources they come from."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lowland.common.data.images import UNLABELED, Joined, Rows, Shelf, Source
from lowland.common.data.settings import DataSettings
from lowland.common.data.sources import read_source
from lowland.common.errors import InputError, some

PARTS = ("train", "val", "test", "unlabeled")


@dataclass
class Catalog:
    """The training images come first, so their rows are the indices that other suites use."""

    images: Joined
    labels: Rows
    parts: Rows
    """Each row's index into PARTS."""
    classes: list[str]
    channels: int

    def rows(self, part: str) -> Rows:
        return np.flatnonzero(self.parts == PARTS.index(part))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every image and label, but of no path."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for column in (self.labels, self.parts):
            digest.update(column.astype("<i8").tobytes())
        for row in range(len(self.images)):
            digest.update(self.images.stored(row))
        return digest.hexdigest()[:16]


def read_catalog(data: DataSettings) -> Catalog:
    source = read_source(data.source)
    if "train" not in source:
        raise InputError(f"{data.source} has no training images, only: {', '.join(source)}.")
    shelves = {part: [source[part]] if part in source else [] for part in PARTS}
    for part, location in (("val", data.val), ("test", data.test)):
        if isinstance(location, str):
            other = read_source(location)
            shelves[part] = [other[part]] if part in other else list(other.values())
    if data.unlabeled:
        shelves["unlabeled"] += _unlabeled_shelves(read_source(data.unlabeled))

    classes = source["train"].classes
    if len(classes) < 2:
        raise InputError(f"{data.source} has {len(classes)} labeled classes, and a classifier needs at least 2.")
    listed = [(part, shelf) for part in PARTS for shelf in shelves[part]]
    labels = np.concatenate([_labels(shelf, part, classes) for part, shelf in listed])
    parts = np.concatenate([np.full(len(shelf.images), PARTS.index(part)) for part, shelf in listed])
    return Catalog(
        Joined([shelf.images for _, shelf in listed]),
        labels,
        parts,
        classes,
        channels=1 if all(shelf.gray for _, shelf in listed) else 3,
    )


def _unlabeled_shelves(source: Source) -> list[Shelf]:
    """Never another source's test or validation images, and never its labels."""
    kept = [source[part] for part in ("train", "unlabeled") if part in source]
    if not kept:
        raise InputError(f"data.unlabeled has only {' and '.join(source)} images, and those are never trained on.")
    return [replace(shelf, labels=np.full(len(shelf.images), UNLABELED), classes=[]) for shelf in kept]


def _labels(shelf: Shelf, part: str, classes: list[str]) -> Rows:
    """The shelf's labels, numbered as the training classes are. Classes match by name."""
    used = [shelf.classes[label] for label in np.unique(shelf.labels) if label != UNLABELED]
    if unknown := [name for name in used if name not in classes]:
        raise InputError(
            f"The {part} images have classes that the training images lack: {some(unknown)}. "
            f"The training classes are {some(classes, 10)}."
        )
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([*(numbers.get(name, UNLABELED) for name in shelf.classes), UNLABELED])[shelf.labels]
