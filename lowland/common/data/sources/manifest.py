"""Manifests: CSV, TSV or JSON Lines files that give each image's path, label and domain."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lowland.common.data.images import Files
from lowland.common.data.sources.base import SPLIT_ALIASES, Categories, Source, SourceSplit
from lowland.common.data.sources.columns import Columns, group_column, tidy
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
TITLE_ROWS = 20
Table = tuple[list[str], list[tuple[int, dict[str, str]]]]
"""The headers, and each row with its line number."""


class Entry(NamedTuple):
    label: str
    domain: str
    group: str
    split: str


def from_manifest(path: Path, columns: Columns, group: str | None = None) -> Source:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it as that (in Excel, 'CSV UTF-8').") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    headers, rows = (
        _json_lines(text, path) if path.suffix.lower().endswith(("jsonl", "json")) else _csv(text, path, columns)
    )
    image, label, domain = (columns.find(role, headers, str(path)) or "" for role in ("image", "label", "domain"))
    split_column = next((header for header in headers if tidy(header) == "split"), "")
    group = group_column(group, headers)
    if not image or not rows:
        raise InputError(f"{path} lists no images. Each row needs a `path`, or name its column in data.columns.image.")

    entries: dict[str, Entry] = {}
    for line, row in rows:
        if not row.get(image):
            raise InputError(f"{path}, line {line} has no {image}. Give it one, or remove the line.")
        split = SPLIT_ALIASES.get(row.get(split_column, "").lower() or "train")
        if split is None:
            raise InputError(
                f"{path}, line {line}: {split_column} is '{row[split_column]}'. Write train, val, test or unlabeled."
            )
        label_name, domain_name, group_name = (_plain_name(row.get(key, "")) for key in (label, domain, group or ""))
        entry = Entry(label_name, domain_name, group_name, split)
        if entries.setdefault(_locate(row[image], path.parent), entry) != entry:
            raise InputError(f"{path}, line {line} lists {row[image]} again, with other values. Keep one of the lines.")
    _warn_of_twins({entry.label for entry in entries.values()}, path)

    classes = list({entry.label for entry in entries.values()})
    source = {}
    for split in dict.fromkeys(entry.split for entry in entries.values()):
        members = {file: entry for file, entry in entries.items() if entry.split == split}
        labels, domains, groups, _ = zip(*members.values(), strict=True)
        source[split] = SourceSplit(
            Files(list(members)),
            Categories.named(labels, classes),
            Categories.named(domains),
            groups=Categories.named(groups) if group else None,
        )
    return source


def _csv(text: str, path: Path, columns: Columns) -> Table:
    """The header is the first row that names the images' column, under the delimiter that finds most columns."""

    def read(delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield reader.line_num, [cell.strip() for cell in cells]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. Check the quotes up to there.") from error

    def known(cells: list[str]) -> int:
        return sum(tidy(cell) in columns.names_for(role) for cell in cells for role in Columns.model_fields)

    candidates = [
        (known(cells), -line, delimiter)
        for delimiter in ",;\t|"
        for line, cells in islice(read(delimiter, strict=False), TITLE_ROWS)
        if any(tidy(cell) in columns.names_for("image") for cell in cells)
    ]
    if not candidates:
        raise InputError(
            f"{path} has no header row with a column `{columns.image or 'path'}`. Add one, such as path,label,domain, "
            "or name your columns in data.columns.image and data.columns.label."
        )
    _, before_header, delimiter = max(candidates, key=lambda candidate: candidate[:2])
    (_, headers), *body = (row for row in read(delimiter, strict=True) if row[0] >= -before_header)
    body = [(line, cells) for line, cells in body if cells != headers]  # of a file that was appended
    width = max(index for index, header in enumerate(headers, 1) if header)
    for line, cells in body:
        if any(cells[width:]):
            raise InputError(f"{path}, line {line} has more cells than the header. Quote any that holds '{delimiter}'.")
    rows = [(line, {h: cell for h, cell in zip(headers, cells, strict=False) if h}) for line, cells in body]
    return [header for header in headers if header], rows


def _json_lines(text: str, path: Path) -> Table:
    rows = []
    for line, content in enumerate(text.split("\n"), 1):
        if content.strip():
            try:
                # Numbers stay as written, so 1.10 is not 1.1. A bare NaN is how Python writes a missing value.
                pairs = json.loads(content, parse_int=str, parse_float=str, parse_constant=lambda _: None).items()
            except (ValueError, AttributeError, RecursionError):
                raise InputError(f"{path}, line {line} is not one JSON object. Repair or remove it.") from None
            rows.append((line, {tidy(key): _as_text(value) for key, value in pairs}))
    return list(dict.fromkeys(key for _, row in rows for key in row)), rows


def _as_text(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def _plain_name(cell: str) -> str:
    """Without the apostrophe by which `predict` and `suggest` keep a spreadsheet from running it."""
    return re.sub(r"^'(?=[-=+@])", "", " ".join(cell.split()))


def _locate(written: str, folder: Path) -> str:
    """Paths start at the manifest. They may have Windows' backslashes, or another system's spelling of accents."""
    path = os.path.normpath(folder / written.replace("\\", "/"))
    if path.isascii():
        return path
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((spelling for spelling in spellings if Path(spelling).exists()), path)


def _warn_of_twins(labels: set[str], path: Path) -> None:
    if twins := sorted(label for label in labels if label != label.lower() and label.lower() in labels):
        warn(f"In {path}, {some(twins)} is also written in lower case. Each spelling is a class of its own.")
