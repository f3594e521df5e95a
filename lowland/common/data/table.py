"""All of a run's images in one numbered table, whichever sources they come from."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowland.common.data.decoding import require_bright
from lowland.common.data.images import Joined, Rows
from lowland.common.data.names import require_one_spelling, spelled_as, warn_of_odd_classes
from lowland.common.data.reading import read_source
from lowland.common.data.scan import Scanned, scan
from lowland.common.data.settings import DataSettings
from lowland.common.data.sources.base import UNKNOWN, Categories, Source, SourceSplit
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some

SPLITS = ("train", "val", "test", "unlabeled")


@dataclass(frozen=True)
class ImageTable:
    """The training images come first, so their rows are the indices that other suites use."""

    name: str
    images: Joined
    hashes: Rows
    pixel_hashes: Rows
    """The same for a copy in another lossless format."""
    splits: Rows
    """Each row's index into SPLITS, or UNKNOWN for an unreadable image, which keeps its number but has no role."""
    labels: Rows
    classes: list[str]
    domains: Rows
    domain_names: list[str]
    channels: int
    faults: dict[int, str]
    groups: Rows
    """By `data.group`, or UNKNOWN."""
    group_names: list[str]
    likely_groups: dict[str, Rows]
    """Likewise, by each column that `data.group` perhaps should name."""
    listed_splits: Rows
    """`splits`, as it would be if every image were readable."""

    def rows(self, *splits: str) -> Rows:
        return np.flatnonzero(np.isin(self.splits, [SPLITS.index(split) for split in splits]))

    def by_domain(self, rows: Rows) -> dict[str, Rows]:
        """Rows with no domain go under the empty name."""
        domains, names = self.domains[rows], [*self.domain_names, ""]
        return {names[index]: rows[domains == index] for index in np.unique(domains)}

    def name_of(self, row: int) -> str:
        return self.images.name(row) or f"row {row}"

    @contextmanager
    def naming_faults(self, row: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a user's transform may raise anything
            raise InputError(
                f"Cannot make a view of {self.name_of(row)}: {str(error).strip():.300}. "
                "Check that the file is still there, and that any data.augment suits it."
            ) from error

    def unreadable(self) -> list[str]:
        return [f"{self.name_of(row)} ({fault})" for row, fault in sorted(self.faults.items())]

    @property
    def fingerprint(self) -> str:
        """A hash of every image, label and domain, but of no path."""
        digest = hashlib.sha256(json.dumps([self.classes, self.domain_names]).encode())
        for column in (self.hashes, self.splits, self.labels, self.domains):
            digest.update(column.astype("<i8").tobytes())
        if (self.groups != UNKNOWN).any():
            digest.update(self.groups.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def read_table(data: DataSettings, labeled: bool = True) -> ImageTable:
    """Unless `labeled`, the source need have no labels, and its folders are no classes."""
    source = read_source(data.source, data, labeled)
    if "train" not in source:
        raise InputError(f"{data.source} has no training images, only: {', '.join(source)}.")
    by_split = {split: [source[split]] if split in source else [] for split in SPLITS}
    for split, location in (("val", data.val), ("test", data.test)):
        if isinstance(location, str):
            by_split[split] = split_of(read_source(location, data), split)
    if data.unlabeled:
        by_split["unlabeled"] += _unlabeled_splits(read_source(data.unlabeled, data, labeled=False))

    if data.group and source["train"].groups is None:
        raise InputError(
            f"data.group: {data.source} has no column '{data.group}'. Name a column of a manifest or table."
        )
    for split in (split for split, parts in by_split.items() if data.group and any(not part.groups for part in parts)):
        warn(f"The {split} images have no column '{data.group}', so data.group cannot keep them apart from others.")

    classes = source["train"].labels.names
    if len(classes) < 2 and labeled:
        raise InputError(
            f"A classifier needs at least 2 classes, but {data.source} has {some(classes) or 'no labels'}. "
            "Check the path, or name the labels' column in data.columns.label."
        )
    table = join(Path(data.source.removeprefix("hf:")).name, by_split, classes, data.skip_unreadable)
    if data.rules != 1:
        require_one_spelling(classes, "class")
        require_one_spelling(table.domain_names, "domain")
    warn_of_odd_classes(classes)
    return table


def split_of(source: Source, split: str) -> list[SourceSplit]:
    """A source that is named for one purpose gives its split of that name, or else its only one."""
    if split not in source and len(source) > 1:
        raise InputError(f"data.{split} has no {split} split, but {' and '.join(source)}. Name just the images to use.")
    return [source.get(split) or next(iter(source.values()))]


def join(name: str, by_split: dict[str, list[SourceSplit]], classes: list[str], skip_unreadable: bool) -> ImageTable:
    listed = [(split, content) for split in SPLITS for content in by_split.get(split, [])]
    contents, known = [content for _, content in listed], set(classes)
    labels = [spelled_as(content.labels, classes) for content in contents]
    for (split, _), each in zip(listed, labels, strict=True):
        if unknown := [name for name in each.used() if name not in known]:
            raise InputError(
                f"The {split} images have classes that the training images lack: {some(unknown)}. "
                f"Classes match by name, and those of training are {some(classes, 10)}."
            )

    def numbered(columns: list[Categories | None]) -> tuple[Rows, list[str]]:
        names = sorted({name for column in columns if column for name in column.used()})
        filled = (
            column or Categories.unknown(len(each.images)) for column, each in zip(columns, contents, strict=True)
        )
        return np.concatenate([column.numbered_as(names) for column in filled]), names

    images = Joined([content.images for content in contents])
    scanned = [each for piece in images.pieces for each in scan(piece)]
    faults = {row: each.fault for row, each in enumerate(scanned) if each.fault}
    splits = np.concatenate([np.full(len(content.images), SPLITS.index(split)) for split, content in listed])
    domains, domain_names = numbered([content.domains for content in contents])
    groups, group_names = numbered([content.groups for content in contents])
    table = ImageTable(
        name=name,
        images=images,
        hashes=np.array([each.hash for each in scanned], np.int64),
        pixel_hashes=np.array([each.pixel_hash for each in scanned], np.int64),
        splits=np.where([bool(each.fault) for each in scanned], UNKNOWN, splits),
        labels=np.concatenate([each.numbered_as(classes) for each in labels]),
        classes=classes,
        domains=domains,
        domain_names=domain_names,
        channels=1 if all(content.gray for content in contents) else 3,
        faults=faults,
        groups=groups,
        group_names=group_names,
        likely_groups={
            column: numbered([each.likely_groups.get(column) for each in contents])[0]
            for column in dict.fromkeys(column for content in contents for column in content.likely_groups)
        },
        listed_splits=splits,
    )
    require_bright([each.brightest for each in scanned], name)
    _warn_of_doubts(table, scanned)
    if faults and not skip_unreadable:
        raise InputError(
            f"Cannot read {some(table.unreadable())}. Repair or remove what is damaged, "
            "or leave it out with data.skip_unreadable=true."
        )
    if faults:
        warn(f"Leaving out what cannot be read: {some(table.unreadable())}.")
    return table


def _warn_of_doubts(table: ImageTable, scanned: list[Scanned]) -> None:
    doubts = {
        "have several pages or frames, of which only the first is used": [each.pages for each in scanned],
        "have a fourth band unlike transparency, which is what it counts as, but for TIFFs, where it is left out": [
            each.fourth_band for each in scanned
        ],
    }
    for doubt, flags in doubts.items():
        if any(flags):
            warn(f"{sum(flags):,} images, such as {table.name_of(flags.index(True))}, {doubt}.")


def _unlabeled_splits(source: Source) -> list[SourceSplit]:
    """Never another source's test or validation images, and never its labels."""
    kept = [source[split] for split in ("train", "unlabeled") if split in source]
    if not kept:
        raise InputError(f"data.unlabeled has only {' and '.join(source)} images, and those are never trained on.")
    return [replace(content, labels=Categories.unknown(len(content.images))) for content in kept]
