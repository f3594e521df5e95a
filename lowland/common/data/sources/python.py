"""Data sets that a Python caller passes: torch's, any sequence, or Hugging Face's."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from lowland.common.data.decoding import PixelRange, open_image
from lowland.common.data.images import UNKNOWN, Images
from lowland.common.data.scan import Scanned, scan_image
from lowland.common.data.sources.base import Categories, Source, SourceSplit
from lowland.common.data.sources.columns import Reading
from lowland.common.utils.console import progress
from lowland.common.utils.errors import InputError

READ_TWICE = 16


@dataclass
class Items(Images):
    """The images stay in the data set, which is asked for each whenever it is needed."""

    dataset: Sequence[Any]
    pixel_range: PixelRange
    scans: list[Scanned] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.dataset)

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        return open_image(_fields(self.dataset[int(row)])[0], self.pixel_range)

    def scan(self) -> list[Scanned]:
        return self.scans

    def name(self, row: int) -> str:
        return self.names[row]


def from_python(dataset: Any, reading: Reading) -> Source:
    if "datasets" in sys.modules and isinstance(dataset, sys.modules["datasets"].Dataset):
        from lowland.common.data.sources.huggingface import from_table

        table = dataset.with_format(None)
        return from_table(table.flatten_indices() if table._indices else table, "the data set", reading)
    if isinstance(dataset, str | dict) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"A data set has a length and numbered items, unlike this {type(dataset).__name__}. Pass a torch Dataset, "
            "a list, or one split of a Hugging Face data set. A path goes in data.source or data.unlabeled."
        )
    if not len(dataset):
        raise InputError("The data set is empty.")
    images, labels, domains, gray = Items(dataset, reading.pixel_range), [], [], True
    with progress("checking images", len(dataset), "images") as bar:
        for row in range(len(dataset)):
            given, label, domain = _fields(dataset[row])
            image = open_image(given, reading.pixel_range)
            if row < READ_TWICE and images.open(row).tobytes() != image.tobytes():
                raise InputError("The data set changes its images at random. Drop its transform: Lowland augments.")
            # A file has the hash that it has on the command line, so both find the same entries in the store.
            path = Path(given).resolve() if isinstance(given, str | PathLike) else None
            content = path.read_bytes() if path else repr(image.size).encode() + image.tobytes()
            images.scans.append(scan_image(content, image))
            images.names.append(str(path or ""))
            labels.append(label)
            domains.append(domain)
            gray &= image.mode == "L"
            bar.advance()
    return {"train": SourceSplit(images, categories_of(labels, _classes(dataset)), categories_of(domains), gray)}


def _fields(item: Any) -> tuple[Any, Any, Any]:
    """The image, the label and the domain."""
    image, label, domain, *_ = (*item, None, None) if isinstance(item, tuple | list) else (item, None, None)
    return image, label, domain


def _classes(dataset: Any) -> list[str]:
    """The names that torchvision's data sets have, through any Subset."""
    if hasattr(dataset, "classes"):
        return [str(name) for name in dataset.classes]
    return _classes(dataset.dataset) if hasattr(dataset, "dataset") else []


def categories_of(given: list[Any], names: Sequence[str] = ()) -> Categories:
    """From names or whole numbers. None, NaN and -1 say that there is none."""
    arrays = Tensor | np.ndarray | np.generic
    values: list[Any] = [each.tolist() if isinstance(each, arrays) else each for each in given]
    values = [UNKNOWN if value is None or value != value else value for value in values]
    values = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
    if odd := [value for value in values if not isinstance(value, int | str)]:
        raise InputError(f"A label is one name or one whole number, not {odd[0]!r:.60}.")
    if any(isinstance(value, str) for value in values):
        return Categories.named(["" if value == UNKNOWN else str(value) for value in values])
    found = sorted(set(values) - {UNKNOWN})
    if names and not set(found) <= set(range(len(names))):
        raise InputError(f"The data set's labels run from {found[0]} to {found[-1]}, but it has {len(names)} classes.")
    places = {value: place for place, value in enumerate(found)}
    indices = np.array([places.get(value, UNKNOWN) for value in values], np.int64)
    return Categories(indices, [names[value] if names else str(value) for value in found])
