"""Data sets that a Python caller passes: torch's, any sequence, or Hugging Face's."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from lowland.data.decoding import PixelRange, open_image
from lowland.data.images import UNKNOWN, Images, Scanned, scan_image
from lowland.data.sources.base import Categories, Source, SourceSplit
from lowland.data.sources.columns import ReaderOptions
from lowland.data.sources.manifest import from_sheet
from lowland.data.sources.sheets import sheet_of_frame
from lowland.utils.messages import InputError, progress

READ_TWICE = 16
CHANGED: list[str] = []


@dataclass
class Items(Images):
    """The images stay in the data set, which is asked for each whenever it is needed."""

    suits_threads = False  # a user's data set may hold a connection or a file's position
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


def from_python(dataset: Any, reading: ReaderOptions) -> Source:
    if "pandas" in sys.modules and isinstance(dataset, sys.modules["pandas"].DataFrame):
        return _from_frame(dataset, reading)
    if "datasets" in sys.modules and isinstance(dataset, sys.modules["datasets"].Dataset):
        from lowland.data.sources.huggingface import from_table, with_images

        table = with_images(dataset.with_format(None))
        return from_table(table.flatten_indices() if table._indices else table, "the data set", reading)
    if isinstance(dataset, str | dict) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"A data set has a length and numbered items, unlike this {type(dataset).__name__}. Pass a torch Dataset, "
            "a list, a DataFrame, or one split of a Hugging Face data set."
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
    return {"train": SourceSplit(images, _named(dataset, labels), categories_of(domains), gray)}


def _fields(item: Any) -> tuple[Any, Any, Any]:
    """The image, the label and the domain."""
    image, label, domain, *_ = (*item, None, None) if isinstance(item, tuple | list) else (item, None, None)
    return image, label, domain


def _from_frame(frame: Any, reading: ReaderOptions) -> Source:
    """Reads a DataFrame as a manifest in the working directory or, if it holds the images themselves, as a table."""
    held = Image.Image | np.ndarray | Tensor | bytes | dict
    if not (len(frame) and any(isinstance(cell, held) for cell in frame.iloc[0])):
        return from_sheet(sheet_of_frame(frame), Path.cwd() / "DataFrame", reading)
    import datasets  # it takes seconds to import

    def stored(cell: Any) -> Any:
        is_array = isinstance(cell, np.ndarray | Tensor) and cell.ndim > 1
        return open_image(cell, reading.pixel_range) if is_array else cell

    cells = frame.astype(object).where(frame.notna(), None)
    columns = {str(header): list(map(stored, cells[header])) for header in cells}
    return from_python(datasets.Dataset.from_dict(columns), reading)


def _named(dataset: Any, labels: list[Any]) -> Categories:
    """Gives the labels the names that the data set has for them, where those are sure to be true."""
    numbered = categories_of(labels)
    lists = [_classes(dataset, row, text) for row, text in enumerate(numbered.texts())]
    distinct = {id(each): [str(name) for name in each] for each in lists}
    named = {tuple(names) for key, names in distinct.items() if key != id(CHANGED)}
    if len(named) < 2:
        return numbered if id(CHANGED) in distinct else categories_of(labels, named.pop())
    if not all(distinct.values()):
        raise InputError("The joined data sets number their classes differently. Give names as the labels of all.")
    pairs = zip(lists, numbered.texts(), strict=True)
    return Categories.named([str(own[int(text)]) if text.isdecimal() else text for own, text in pairs])


def _classes(dataset: Any, row: int, label: str) -> Sequence[Any]:
    """Returns the names of the torchvision data set that a row is from, or CHANGED if its `label` is not that set's."""
    if isinstance(dataset, ConcatDataset):
        piece = bisect_right(dataset.cumulative_sizes, row)
        return _classes(dataset.datasets[piece], row - [0, *dataset.cumulative_sizes][piece], label)
    if isinstance(dataset, Subset) and not hasattr(dataset, "classes"):
        return _classes(dataset.dataset, int(dataset.indices[row]), label)
    if hasattr(dataset, "dataset") and not hasattr(dataset, "classes"):  # a wrapper of the user's own
        return _classes(dataset.dataset, row, label) if len(dataset.dataset) == len(dataset) else CHANGED
    classes = getattr(dataset, "classes", ())
    if hasattr(dataset, "samples") and hasattr(dataset, "root") and label.isdecimal():  # its folder tells the truth
        folders = Path(dataset.samples[row][0]).parts
        return classes if int(label) < len(classes) and classes[int(label)] in folders else CHANGED
    if hasattr(dataset, "targets") and label.isdecimal():
        return classes if str(np.asarray(dataset.targets[row]).tolist()) == label else CHANGED
    return classes if getattr(dataset, "target_transform", None) is None else CHANGED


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
