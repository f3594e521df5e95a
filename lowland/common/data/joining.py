"""Joins the images of several sources into one table."""

from pathlib import Path

import numpy as np

from lowland.common.data.decoding import require_contrast
from lowland.common.data.images import Joined, Rows
from lowland.common.data.names import spelled_as
from lowland.common.data.scan import Scanned, stacked_thumbnails
from lowland.common.data.settings import DataSettings
from lowland.common.data.sources.account import Account
from lowland.common.data.sources.base import Categories, SourceSplit
from lowland.common.data.sources.marks import follows, kind_of, mark, names_the_classes, origins_in
from lowland.common.data.table import SPLITS, ImageTable
from lowland.common.utils.console import counted, warn
from lowland.common.utils.errors import InputError, some

BySplit = dict[str, list[SourceSplit]]


def join(by_split: BySplit, classes: list[str], data: DataSettings, account: Account) -> ImageTable:
    """Scans the images of all splits into one table. Each image is still an origin of its own."""
    listed = [(split, content) for split in SPLITS for content in by_split.get(split, [])]
    contents, known = [content for _, content in listed], set(classes)
    labels = [spelled_as(content.labels, classes) for content in contents]
    for (split, _), each in zip(listed, labels, strict=True):
        if unknown := [name for name in each.used() if name not in known]:
            raise InputError(
                f"The {split} images have classes that the training images lack: {some(unknown)}. "
                f"Classes match by name, and those of training are {some(classes, 10)}."
            )

    images = Joined([content.images for content in contents])
    scanned = images.scan()
    numbers = np.concatenate([each.numbered_as(classes) for each in labels])
    domains = _stacked_categories([content.domains for content in contents], contents)
    groups, marks = _groups_and_marks(contents, numbers, domains.indices, data, "train" in by_split)
    suggested = "train" in by_split and contents[0].suggested
    table = ImageTable(
        name=data.make or Path(data.source.removeprefix("hf:")).name,
        images=images,
        hashes=np.array([each.hash for each in scanned], np.int64),
        likeness=np.array([each.likeness for each in scanned], np.int64),
        splits=np.concatenate([np.full(len(content.images), SPLITS.index(split)) for split, content in listed]),
        labels=numbers,
        classes=classes,
        domains=domains.indices,
        domain_names=domains.names,
        groups=groups.indices,
        group_names=groups.names,
        marks=marks,
        origins=np.arange(len(images)),
        thumbnails=stacked_thumbnails([each.thumbnail for each in scanned]),
        channels=1 if all(content.gray for content in contents) else 3,
        pixel_range=data.pixel_range,
        faults={row: each.fault for row, each in enumerate(scanned) if each.fault},
        suggested=suggested,
        at_random=np.array(contents[0].at_random if suggested else [], np.int64),
    )
    for split in np.unique(table.splits) if account.judges else ():
        depths = (scanned[row].depth for row in np.flatnonzero(table.splits == split))
        require_contrast(list(filter(None, depths)), f"most {SPLITS[split]} images of {table.name}")
    _warn_of_doubts(table, scanned)
    if table.faults and not data.skip_unreadable:
        raise InputError(
            f"Cannot read {some(table.unreadable())}. Repair or remove what is damaged, "
            "or leave it out with data.skip_unreadable=true."
        )
    if table.faults:
        warn(f"Leaving out what cannot be read: {some(table.unreadable())}.")
    return table


def _stacked_categories(columns: list[Categories | None], contents: list[SourceSplit]) -> Categories:
    """Joins a column of each of the `contents`, which some may lack."""
    names = sorted({name for column in columns if column for name in column.used()})
    filled = (column or Categories.unknown(len(each.images)) for column, each in zip(columns, contents, strict=True))
    return Categories(np.concatenate([column.numbered_as(names) for column in filled]), names)


def _groups_and_marks(
    contents: list[SourceSplit], labels: Rows, domains: Rows, data: DataSettings, is_trained_on: bool
) -> tuple[Categories, list[tuple[str, ...]]]:
    """Returns the first column of origins, and all that the columns and the names say of each image's."""
    found = [origins_in(each, data.group) for each in contents]
    kinds = dict.fromkeys(kind for each in found for kind in each)
    columns = {kind: _stacked_categories([each.get(kind) for each in found], contents) for kind in kinds}
    if data.group == "auto" and is_trained_on:
        columns = {kind: each for kind, each in columns.items() if not names_the_classes(kind, each.indices, labels)}
        if data.usual_layout == "domain/class":
            columns = {kind: each for kind, each in columns.items() if not follows(each.indices, domains)}
    first = next((columns[kind] for kind in map(kind_of, contents[0].groups) if kind in columns), None)
    texts = [[text and mark(kind, text) for text in each.texts()] for kind, each in columns.items()]
    marks = [tuple(filter(None, own)) for own in zip(*texts, strict=True)]
    return first or Categories.unknown(len(labels)), marks or [()] * len(labels)


def _warn_of_doubts(table: ImageTable, scanned: list[Scanned]) -> None:
    doubts = {
        "Only the first page is read of a file with several pages or frames": [each.pages for each in scanned],
        "A fourth band that looks unlike transparency is dropped from a TIFF, and is read as transparency elsewhere": [
            each.fourth_band for each in scanned
        ],
    }
    for doubt, flags in doubts.items():
        if any(flags):
            images = counted(sum(flags), "image")
            warn(f"{doubt}. This concerns {images}, such as {table.name_of(flags.index(True))}.")
