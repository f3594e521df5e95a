"""Manifests: tables that give each image's path, label and domain."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from lowland.data.decoding import image_suffixes
from lowland.data.images import Files
from lowland.data.sources.base import Categories, Source, SourceSplit
from lowland.data.sources.columns import ReaderOptions, splits_of
from lowland.data.sources.listing import Account, walk
from lowland.data.sources.marks import columns_of_origins
from lowland.data.sources.names import BY_THE_MODEL, NO_VALUE, PICKED, SPLIT_FLAGS, SUGGESTION_COLUMNS, TRUTHS, tidy
from lowland.data.sources.sheets import INDEX, Sheet, read_sheet
from lowland.utils.messages import InputError, note, some

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's


class Entry(NamedTuple):
    label: str
    domain: str
    split: str


def from_manifest(path: Path, reading: ReaderOptions) -> Source:
    return from_sheet(read_sheet(path, reading), path, reading)


def from_sheet(sheet: Sheet, path: Path, reading: ReaderOptions) -> Source:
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


def _one_hot(table: dict[str, list[str]], lines: list[int], reading: ReaderOptions, where: str) -> list[str]:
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


def locate(written: Sequence[str], manifest: Path) -> list[str]:
    """Paths start at the manifest. If none of them does, they are ids, or another machine's, and are searched for."""
    paths = [path_from(manifest.parent, each) for each in written]
    if any(map(os.path.isfile, paths)):
        return paths
    by_name = defaultdict(list)
    for folder, names in walk(manifest.parent, Account(strict=False)):
        for name in names:
            for key in {_key(name), _key(Path(name).stem)}:
                by_name[key].append(folder / name)
    found = {each: _search(each, by_name, manifest) for each in written}
    if example := next((f"{each} is {file}" for each, file in found.items() if file), None):
        note(f"Finding the images of {manifest} by their names: {example}.")
    seen: dict[Path, str] = {}
    for each, file in found.items():
        if file and seen.setdefault(file, each) != each:
            raise InputError(
                f"In {manifest}, both {seen[file]} and {each} would be {file}. Write paths from its folder."
            )
    return [str(found[each] or path) for each, path in zip(written, paths, strict=True)]


def path_from(folder: Path, written: str) -> str:
    """Resolves a written path, which may have Windows' backslashes, or another system's spelling of accents."""
    path = os.path.normpath(folder / written.replace("\\", "/"))
    if path.isascii():
        return path
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((spelling for spelling in spellings if Path(spelling).exists()), path)


def _search(written: str, by_name: dict[str, list[Path]], manifest: Path) -> Path | None:
    """The file of that name whose folders agree longest with those written, or else with the manifest's name."""
    *folders, name = map(_key, re.split(r"[/\\]|\?d=", written))  # the last is how Label Studio names a local file
    files = by_name.get(name) or by_name.get(UPLOAD_PREFIX.sub("", unquote(name)), [])

    def agreement(file: Path) -> tuple[int, bool]:
        own = [_key(part) for part in file.parent.parts]
        first_word = re.split(r"[\W_]", _key(manifest.stem))[0]
        return sum(takewhile(bool, map(eq, folders[::-1], own[::-1]))), own[-1].startswith(first_word)

    if folders and not (UPLOAD_PREFIX.match(name) or "://" in written):  # `images/1.jpg` is never `masks/1.jpg`
        files = [file for file in files if agreement(file)[0] or file.parent == manifest.parent]
    most = max(map(agreement, files), default=None)
    best = [file for file in files if agreement(file) == most]
    if len(best) > 1:
        raise InputError(f"In {manifest}, {written} could be any of {some(best, 3)}. Write paths from its folder.")
    return best[0] if best else None


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
