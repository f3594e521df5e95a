"""Image data sets that Hugging Face `datasets` reads: hub ids, and local folders of parquet files."""

from pathlib import Path

import datasets
import numpy as np

from lowland.common.data.images import Files, Images
from lowland.common.data.sources.base import SPLIT_ALIASES, UNKNOWN, Categories, Source, SourceSplit
from lowland.common.data.sources.columns import Columns, group_column
from lowland.common.utils.errors import InputError
from lowland.common.utils.hub import from_hub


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


def from_id(name: str, columns: Columns, group: str | None) -> Source:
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
    return _source(tables, name, columns, group)


def from_parquet(folder: Path, columns: Columns, group: str | None) -> Source:
    try:
        tables = datasets.load_dataset(str(folder))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise InputError(f"Cannot read the parquet files in {folder}. Copy or download them again. {cause}") from error
    return _source(tables, str(folder), columns, group)


def _source(tables: datasets.DatasetDict, name: str, columns: Columns, group: str | None) -> Source:
    source = {
        SPLIT_ALIASES[split]: source_split(table, name, columns, group)
        for split, table in tables.items()
        if split in SPLIT_ALIASES
    }
    if not source:
        raise InputError(f"'{name}' has no split named train, validation or test, only: {', '.join(tables)}.")
    return source


def source_split(table: datasets.Dataset, name: str, columns: Columns, group: str | None) -> SourceSplit:
    def of_type(kind: type) -> list[str]:
        return [column for column, feature in table.features.items() if isinstance(feature, kind)]

    headers, pictures = table.column_names, of_type(datasets.Image)
    if not pictures:
        raise InputError(f"'{name}' has no column of images. Its columns are: {', '.join(headers)}.")
    image = columns.find("image", pictures, f"'{name}'", by_type=pictures) or pictures[0]
    domain = columns.find("domain", headers, f"'{name}'")
    label = columns.find("label", headers, f"'{name}'", [c for c in of_type(datasets.ClassLabel) if c != domain])
    groups = _categories(table, column) if (column := group_column(group, headers)) else None
    return SourceSplit(Column(table, image), _categories(table, label), _categories(table, domain), groups=groups)


def _categories(table: datasets.Dataset, column: str | None) -> Categories:
    if column is None:
        return Categories.unknown(len(table))
    if not isinstance(table.features[column], datasets.ClassLabel | datasets.Value):
        raise InputError(
            f"The column '{column}' must hold one name or number for each image. Name another in data.columns."
        )
    values = table.data.column(column).to_pylist()
    if names := getattr(table.features[column], "names", None):
        numbers = {number: number for number in range(len(names))}
    else:
        found = sorted({value for value in values if value == value} - {None, "", UNKNOWN})  # NaN differs from itself
        numbers, names = {value: number for number, value in enumerate(found)}, list(map(str, found))
    return Categories(np.array([numbers.get(value, UNKNOWN) for value in values], np.int64), names)
