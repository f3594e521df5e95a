"""All of a run's images in one numbered table, whichever sources they come from."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowland.common.data.images import Joined, Rows
from lowland.common.data.reading import read_source
from lowland.common.data.scan import scan
from lowland.common.data.settings import DataSettings
from lowland.common.data.sources.base import UNKNOWN, Categories, Source, SourceSplit
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some

SPLITS = ("train", "val", "test", "unlabeled")


@dataclass(frozen=True)
class Catalog:
    """The training images come first, so their rows are the indices that other suites use."""

    name: str
    images: Joined
    hashes: Rows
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


def read_catalog(data: DataSettings, labeled: bool = True) -> Catalog:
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
    return join(Path(data.source.removeprefix("hf:")).name, by_split, classes, data.skip_unreadable)


def split_of(source: Source, split: str) -> list[SourceSplit]:
    """A source that is named for one purpose gives its split of that name, or else its only one."""
    if split not in source and len(source) > 1:
        raise InputError(f"data.{split} has no {split} split, but {' and '.join(source)}. Name just the images to use.")
    return [source.get(split) or next(iter(source.values()))]


def join(name: str, by_split: dict[str, list[SourceSplit]], classes: list[str], skip_unreadable: bool) -> Catalog:
    listed = [(split, content) for split in SPLITS for content in by_split.get(split, [])]
    for split, content in listed:
        if unknown := [name for name in content.labels.used() if name not in classes]:
            raise InputError(
                f"The {split} images have classes that the training images lack: {some(unknown)}. "
                f"Classes match by name, and those of training are {some(classes, 10)}."
            )
    images = Joined([content.images for _, content in listed])
    scans = [scan(piece) for piece in images.pieces]
    faults = {start + row: why for start, s in zip(images.starts, scans, strict=False) for row, why in s.faults.items()}
    splits = np.concatenate([np.full(len(content.images), SPLITS.index(split)) for split, content in listed])
    splits[list(faults)] = UNKNOWN
    domains = [content.domains or Categories.unknown(len(content.images)) for _, content in listed]
    groups = [content.groups or Categories.unknown(len(content.images)) for _, content in listed]
    domain_names, group_names = (sorted({name for one in each for name in one.used()}) for each in (domains, groups))
    catalog = Catalog(
        name=name,
        images=images,
        hashes=np.concatenate([found.hashes for found in scans]),
        splits=splits,
        labels=np.concatenate([content.labels.numbered_as(classes) for _, content in listed]),
        classes=classes,
        domains=np.concatenate([column.numbered_as(domain_names) for column in domains]),
        domain_names=domain_names,
        channels=1 if all(content.gray for _, content in listed) else 3,
        faults=faults,
        groups=np.concatenate([column.numbered_as(group_names) for column in groups]),
        group_names=group_names,
    )
    if faults and not skip_unreadable:
        raise InputError(
            f"Cannot read {some(catalog.unreadable())}. Repair or remove what is damaged, "
            "or leave it out with data.skip_unreadable=true."
        )
    if faults:
        warn(f"Leaving out what cannot be read: {some(catalog.unreadable())}.")
    return catalog


def _unlabeled_splits(source: Source) -> list[SourceSplit]:
    """Never another source's test or validation images, and never its labels."""
    kept = [source[split] for split in ("train", "unlabeled") if split in source]
    if not kept:
        raise InputError(f"data.unlabeled has only {' and '.join(source)} images, and those are never trained on.")
    return [replace(content, labels=Categories.unknown(len(content.images))) for content in kept]
