"""Image data sets that Hugging Face `datasets` reads: hub ids, and local folders of parquet files."""

from pathlib import Path

import datasets
import numpy as np

from lowland.common.data.images import Files, Images
from lowland.common.data.shelf import PARTS, UNKNOWN, Categories, Shelf, Source
from lowland.common.errors import InputError
from lowland.common.hub import from_hub

LABEL_COLUMNS = ("label", "fine_label", "labels")


class Column(Images):
    """Encoded images in a memory-mapped Arrow table."""

    def __init__(self, table: datasets.Dataset, column: str) -> None:
        self.table = table
        self.column = column

    def __len__(self) -> int:
        return len(self.table)

    def stored(self, row: int) -> bytes:
        cell = self.table.data.column(self.column)[row]  # many times faster than the data set's own indexing
        return cell["bytes"].as_py() or Path(cell["path"].as_py()).read_bytes()

    def name(self, row: int) -> str:
        return self.table.data.column(self.column)[row]["path"].as_py() or ""

    def stamp(self) -> str:
        return (
            self.column + Files([file["filename"] for file in self.table.cache_files]).stamp() + self.table._fingerprint
        )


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
    labels = [column for column in labels if column != "domain"]
    return Shelf(
        Column(table, images[0]),
        _categories(table, labels[0]) if labels else Categories.unknown(len(table)),
        _categories(table, "domain") if "domain" in features else None,
    )


def _categories(table: datasets.Dataset, column: str) -> Categories:
    values = table.data.column(column).to_pylist()
    if names := getattr(table.features[column], "names", None):
        numbers = {number: number for number in range(len(names))}
    else:
        found = sorted(set(values) - {None, "", UNKNOWN})
        numbers, names = {value: number for number, value in enumerate(found)}, list(map(str, found))
    return Categories(np.array([numbers.get(value, UNKNOWN) for value in values], np.int64), names)
