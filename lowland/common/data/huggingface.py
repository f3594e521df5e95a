"""Image data sets that Hugging Face `datasets` reads: hub ids, and local folders of parquet files."""

from io import BytesIO
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from PIL import Image

from lowland.common.data.images import UNLABELED, Images, Rows, Shelf, Source
from lowland.common.errors import InputError
from lowland.common.hub import from_hub

PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test", "unlabeled": "unlabeled"}
LABEL_COLUMNS = ("label", "fine_label", "labels")


class Column(Images):
    """Encoded images in a memory-mapped Arrow table."""

    def __init__(self, table: datasets.Dataset, name: str) -> None:
        self.table = table
        self.name = name

    def __len__(self) -> int:
        return len(self.table)

    def stored(self, row: int) -> bytes:
        cell = self.table.data.column(self.name)[row]  # many times faster than the data set's own indexing
        return cell["bytes"].as_py() or Path(cell["path"].as_py()).read_bytes()

    def open(self, row: int) -> Image.Image:
        return Image.open(BytesIO(self.stored(row)))


def from_id(name: str) -> Source:
    """`name` is OWNER/NAME, or OWNER/NAME/CONFIG."""
    owner, _, rest = name.partition("/")
    repository, _, config = rest.partition("/")
    if not repository:
        raise InputError(f"The hub id 'hf:{name}' needs its owner, as in hf:uoft-cs/cifar10.")
    tables = from_hub(
        lambda: datasets.load_dataset(f"{owner}/{repository}", config or None),
        what=f"the data set '{name}'",
        otherwise="name a local copy with data.source=FOLDER",
    )
    return _source(tables, name)


def from_parquet(folder: Path) -> Source:
    try:
        tables = datasets.load_dataset(str(folder))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise InputError(f"Cannot read the parquet files in {folder}. Copy or download them again. {cause}") from error
    return _source(tables, str(folder))


def _source(tables: datasets.DatasetDict, name: str) -> Source:
    source = {PARTS[split]: _shelf(table, name) for split, table in tables.items() if split in PARTS}
    if not source:
        raise InputError(f"'{name}' has no split named train, validation or test, only: {', '.join(tables)}.")
    return source


def _shelf(table: datasets.Dataset, name: str) -> Shelf:
    features = table.features
    images = [column for column, kind in features.items() if isinstance(kind, datasets.Image)]
    if len(images) != 1:
        raise InputError(f"'{name}' must have one column of images. Its columns are: {', '.join(features)}.")
    labels = [column for column in LABEL_COLUMNS if column in features]
    labels += [column for column, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    if not labels:
        return Shelf(Column(table, images[0]), np.full(len(table), UNLABELED))
    return Shelf(Column(table, images[0]), *_categories(table, labels[0]))


def _categories(table: datasets.Dataset, column: str) -> tuple[Rows, list[str]]:
    """Each row's index into the column's names, or UNLABELED."""
    values: list[Any] = table.data.column(column).to_pylist()
    if names := getattr(table.features[column], "names", None):
        index = {number: number for number in range(len(names))}
    else:
        found = sorted(set(values) - {None, "", UNLABELED})
        index, names = {value: number for number, value in enumerate(found)}, list(map(str, found))
    return np.array([index.get(value, UNLABELED) for value in values], dtype=np.int64), names
