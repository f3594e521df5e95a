"""Manifests: tables that give each image's path, label and domain."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lowland.common.data.decoding import image_suffixes
from lowland.common.data.images import Files
from lowland.common.data.sources.aliases import (
    BY_THE_MODEL,
    NO_VALUE,
    PICKED,
    SPLIT_FLAGS,
    SUGGESTION_COLUMNS,
    TRUTHS,
    tidy,
)
from lowland.common.data.sources.base import Categories, Source, SourceSplit
from lowland.common.data.sources.columns import Reading
from lowland.common.data.sources.locating import locate
from lowland.common.data.sources.marks import columns_of_origins
from lowland.common.data.sources.sheets import INDEX, Sheet, read_sheet
from lowland.common.data.sources.split_columns import splits_of
from lowland.common.utils.errors import InputError, some


class Entry(NamedTuple):
    label: str
    domain: str
    split: str


def from_manifest(path: Path, reading: Reading) -> Source:
    return from_sheet(read_sheet(path, reading), path, reading)


def from_sheet(sheet: Sheet, path: Path, reading: Reading) -> Source:
    """Reads a table that lies at `path`, or whose paths start as if it did."""
    (headers, rows), where = sheet, str(path)
    table, lines = {header: [row.get(header, "") for _, row in rows] for header in headers}, [line for line, _ in rows]
    of_paths = [
        header for header, cells in table.items() if cells and Path(cells[0]).suffix.lower() in image_suffixes()
    ]
    image = reading.find("image", headers, where, of_paths)
    label, domain = (reading.find(role, headers, where) for role in ("label", "domain"))
    if not image or not rows:
        raise InputError(f"{path} lists no images. Each row needs a `path`, or name its column in data.columns.image.")
    if "" in table[image]:
        raise InputError(
            f"{path}, line {lines[table[image].index('')]} has no {image}. Give it one, or remove the line."
        )

    def names(column: str | None) -> list[str]:
        return [plain_name(cell) for cell in table[column]] if column else [""] * len(rows)

    if label:
        reading.require_one_label(label, table, where)
    taken = {image, label, domain, INDEX} - {reading.find("split", headers, where)}
    rest = {header: names(header) for header in table if header not in taken}
    # A named column may be the domains too, as where each patient is one.
    searched = rest if reading.group == "auto" else {header: names(header) for header in table}
    groups = columns_of_origins(searched, reading.group)
    rest = {header: cells for header, cells in rest.items() if header not in groups}
    labels = names(label)
    if reading.labeled:
        labels = _without_minus_one(labels, where) if label else _one_hot(rest, lines, reading, where)
    others = {header: cells for header, cells in rest.items() if label or header not in labels}
    listed = map(Entry, labels, names(domain), splits_of(others, lines, reading, where))

    entries: dict[str, tuple[int, Entry]] = {}
    for row, (file, entry) in enumerate(zip(locate(table[image], path), listed, strict=True)):
        if entries.setdefault(file, (row, entry))[1] != entry:
            raise InputError(
                f"{path}, line {lines[row]} lists {table[image][row]} again, with other values. Keep one of the lines."
            )
    from_suggest = table.keys() >= set(SUGGESTION_COLUMNS)
    is_picked = [from_suggest or cell == BY_THE_MODEL for cell in table.get(PICKED, [""] * len(rows))]
    source = {}
    for split in dict.fromkeys(entry.split for _, entry in entries.values()):
        members = {file: row for file, (row, entry) in entries.items() if entry.split == split}
        own_labels, domains, _ = zip(*(entries[file][1] for file in members), strict=True)
        source[split] = SourceSplit(
            Files(list(members), reading.pixel_range),
            Categories.named(own_labels, labels),
            Categories.named(domains),
            groups={name: replace(each, indices=each.indices[list(members.values())]) for name, each in groups.items()},
            suggested=split == "train" and any(is_picked),
            at_random=[place for place, row in enumerate(members.values()) if not is_picked[row]],
        )
    return source


def plain_name(cell: str) -> str:
    """Tidies a cell, and drops the apostrophe by which `predict` and `suggest` keep a spreadsheet from running it."""
    name = " ".join(cell.split())
    return "" if name in NO_VALUE else re.sub(r"^'(?=[-=+@])", "", name)


def _without_minus_one(labels: list[str], where: str) -> list[str]:
    """Reads -1 as no label, as scikit-learn does. It is a class beside 1 alone, or beside other negative numbers."""
    numbers = {label: float(label) for label in set(labels) if re.fullmatch(r"[-+]?\d+(\.\d*)?", label)}
    values, all_numbers = set(numbers.values()), numbers.keys() == set(labels) - {""}
    if all_numbers and values == {-1, 0, 1}:
        raise InputError(
            f"In {where}, -1 could be a third class beside 0 and 1, or mean that there is no label. "
            "Give the class a name, or leave those cells empty."
        )
    if (all_numbers and values == {-1, 1}) or any(value < 0 and value != -1 for value in values):
        return labels
    return ["" if numbers.get(label) == -1 else label for label in labels]


def _one_hot(table: dict[str, list[str]], lines: list[int], reading: Reading, where: str) -> list[str]:
    """Reads the labels from a column of ones and zeros for each class, if there are such."""
    classes = [
        header
        for header, cells in table.items()
        if all(tidy(cell) in TRUTHS for cell in cells) and any(TRUTHS[tidy(cell)] for cell in cells)
        if not (SPLIT_FLAGS.fullmatch(tidy(header)) and tidy(header) != "train")
    ]
    if len(classes) < 2:
        return [""] * len(lines)
    marked = [[name for name in classes if TRUTHS[tidy(table[name][row])]] for row in range(len(lines))]
    for line, names in zip(lines, marked, strict=True):
        if len(names) > 1:
            raise InputError(
                f"{where} has no `label` column, and line {line} has a 1 under each of {some(names)}. An image has one "
                "class: name its column in data.columns.label, or remove the columns that are no classes."
            )
    if zeros := [row for row, names in enumerate(marked) if not names and any(table[name][row] for name in classes)]:
        reading.account.doubt(
            f"{where}, line {lines[zeros[0]]} has a 0 under each of {some(classes)}. If that is a class, give it a "
            "column. If it means no label, empty those cells."
        )
    return [names[0] if names else "" for names in marked]
