"""Image data sets that Hugging Face `datasets` reads: hub ids, and local folders of parquet files."""

from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np

from lowland.data.decoding import PixelRange
from lowland.data.images import UNKNOWN, Encoded, content_hash, stamp_of
from lowland.data.sources.base import Categories, Source, SourceSplit
from lowland.data.sources.columns import ReaderOptions, splits_of
from lowland.data.sources.marks import columns_of_origins
from lowland.data.sources.names import split_named
from lowland.data.sources.sheets import holds_files
from lowland.utils.files import require_no_lfs_pointer
from lowland.utils.hub import from_hub
from lowland.utils.messages import InputError, counted, note


@dataclass
class Column(Encoded):
    """Encoded images in a memory-mapped Arrow table."""

    table: datasets.Dataset
    column: str
    pixel_range: PixelRange

    def __len__(self) -> int:
        return len(self.table)

    def content(self, row: int) -> bytes:
        cell = self.table.data.column(self.column)[row]  # many times faster than the data set's own indexing
        return cell["bytes"].as_py() or Path(cell["path"].as_py()).read_bytes()

    def name(self, row: int) -> str:
        return self.table.data.column(self.column)[row]["path"].as_py() or ""

    def stamps(self) -> list[str]:
        files = [stamp_of(file["filename"]) for file in self.table.cache_files]
        own = content_hash(repr((self.column, files, self.table._fingerprint)).encode())
        # A cell may hold only the path of a file.
        return [f"{own} {row} {stamp_of(self.name(row))}" for row in range(len(self))]


def hub_tables(name: str) -> datasets.DatasetDict:
    """Downloads a data set. `name` is OWNER/NAME, or OWNER/NAME/CONFIG."""
    owner, _, rest = name.partition("/")
    repository, _, config = rest.partition("/")
    if not repository:
        raise InputError(f"The hub id 'hf:{name}' needs its owner, as in hf:uoft-cs/cifar10.")
    return from_hub(
        lambda: datasets.load_dataset(f"{owner}/{repository}", config or None),
        what=f"the data set '{name}'",
        otherwise="name a local copy with data.source=FOLDER",
    )


def parquet_tables(path: Path) -> datasets.DatasetDict:
    """Opens one file, or a folder of them."""
    try:
        if path.is_dir():
            return datasets.load_dataset(str(path))
        return datasets.load_dataset("parquet", data_files=str(path))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        require_no_lfs_pointer(path)
        cause = str(error.__cause__ or error).splitlines()[0]
        raise InputError(f"Cannot read the parquet files in {path}. Copy or download them again. {cause}") from error


def with_images(table: datasets.Dataset) -> datasets.Dataset:
    """Takes columns of files' bytes for images, where the table declares none."""
    if any(isinstance(kind, datasets.Image) for kind in table.features.values()):
        return table
    for field in table.data.schema:
        if holds_files(field.type):
            table = table.cast_column(field.name, datasets.Image())
    return table


def from_tables(tables: datasets.DatasetDict, name: str, reading: ReaderOptions) -> Source:
    keys = {split: key for key in tables if (split := split_named(key))}
    if not keys:
        raise InputError(f"'{name}' has no split named train, validation or test, only: {', '.join(tables)}.")
    for key, table in tables.items():
        if key not in keys.values():
            note(f"Leaving out the split '{key}' of '{name}', which has {counted(len(table), 'image')}.")
    named = {split: with_images(tables[key]) for split, key in keys.items()}
    if named.keys() == {"train"}:
        return from_table(named["train"], name, reading)
    return {split: source_split(table, name, reading) for split, table in named.items()}


def from_table(table: datasets.Dataset, name: str, reading: ReaderOptions) -> Source:
    """Reads one table, in the splits that its own columns give."""
    taken = _roles(table, name, reading)
    texts = {key: cells for key, cells in _texts(table).items() if key not in taken}
    splits = np.array(splits_of(texts, range(1, len(table) + 1), reading, f"'{name}'"))
    if (splits == "train").all():
        return {"train": source_split(table, name, reading)}
    parts = {str(split): table.select(np.flatnonzero(splits == split)) for split in np.unique(splits)}
    return {split: source_split(part.flatten_indices(), name, reading) for split, part in parts.items()}


def _roles(table: datasets.Dataset, name: str, reading: ReaderOptions) -> tuple[str, str | None, str | None]:
    """The columns of the images, labels and domains."""

    def of_type(kind: type) -> list[str]:
        return [column for column, feature in table.features.items() if isinstance(feature, kind)]

    headers, pictures, where = table.column_names, of_type(datasets.Image), f"'{name}'"
    if not pictures:
        raise InputError(f"{where} has no column of images. Its columns are: {', '.join(headers)}.")
    domain = reading.find("domain", headers, where)
    label = reading.find("label", headers, where, [c for c in of_type(datasets.ClassLabel) if c != domain])
    return reading.find("image", pictures, where, pictures) or pictures[0], label, domain


def source_split(table: datasets.Dataset, name: str, reading: ReaderOptions) -> SourceSplit:
    image, label, domain = _roles(table, name, reading)
    texts = _texts(table)
    if label in texts:
        reading.require_one_label(label, texts, f"'{name}'")
    groups = columns_of_origins({key: cells for key, cells in texts.items() if key != label}, reading.group)
    if reading.group != "auto":  # as they are written, where they need not be text
        groups = {key: _categories(table, key) for key in groups}
    images = Column(table, image, reading.pixel_range)
    return SourceSplit(images, _categories(table, label), _categories(table, domain), groups=groups)


def _texts(table: datasets.Dataset) -> dict[str, list[str]]:
    """Returns the columns that hold a name or a number for each image."""
    plain = [key for key, kind in table.features.items() if isinstance(kind, datasets.ClassLabel | datasets.Value)]
    return {key: _categories(table, key).texts() for key in plain if not holds_files(table.features[key].pa_type)}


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
        numbers = {value: number for number, value in enumerate(found)}
        # pandas stores whole numbers as floats once one is missing.
        names = [str(value).removesuffix(".0") if isinstance(value, float) else str(value) for value in found]
    return Categories(np.array([numbers.get(value, UNKNOWN) for value in values], np.int64), names)
