"""From the sources that a recipe names to its table of images, and from a stored table back to the images."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowland.common.data.decoding import PixelRange, require_bright
from lowland.common.data.images import Files, Images, Joined, Rows
from lowland.common.data.names import require_one_spelling, spelled_as, warn_of_odd_classes
from lowland.common.data.readers import read_source
from lowland.common.data.scan import Scanned
from lowland.common.data.settings import DataSettings
from lowland.common.data.sources.base import Categories, Source, SourceSplit
from lowland.common.data.table import SPLITS, ImageTable
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some
from lowland.common.utils.passed import NOTHING, Passed

BySplit = dict[str, list[SourceSplit]]


def read_table(data: DataSettings, passed: Passed = NOTHING, labeled: bool = True) -> ImageTable:
    """Lists and scans a recipe's images. Unless `labeled`, the source need have no labels, and no class folders."""
    by_split = gather(data, lambda location, labeled: read_source(location, data, passed, labeled), labeled)
    if data.group and by_split["train"][0].groups is None:
        raise InputError(
            f"data.group: {data.source} has no column '{data.group}'. Name a column of a manifest or table."
        )
    for split, parts in by_split.items():
        if data.group and not all(part.groups for part in parts):
            warn(f"The {split} images have no column '{data.group}', so data.group cannot keep them apart from others.")

    classes = by_split["train"][0].labels.names
    if len(classes) < 2 and labeled:
        raise InputError(
            f"A classifier needs at least 2 classes, but {data.source} has {some(classes) or 'no labels'}. "
            "Check the path, or name the labels' column in data.columns.label."
        )
    table = join(Path(data.source.removeprefix("hf:")).name, by_split, classes, data.skip_unreadable, data.pixel_range)
    require_one_spelling(classes, "class")
    require_one_spelling(table.domain_names, "domain")
    warn_of_odd_classes(classes)
    return table


def gather(data: DataSettings, read: Callable[[str, bool], Source], labeled: bool = True) -> BySplit:
    """Sorts the images of all a recipe's sources by split. `read` gets a location, and whether it has labels."""
    source = read(data.source, labeled)
    if "train" not in source:
        raise InputError(f"{data.source} has no training images, only: {', '.join(source)}.")
    by_split = {split: [source[split]] if split in source else [] for split in SPLITS}
    for split, location in (("val", data.val), ("test", data.test)):
        if isinstance(location, str):
            by_split[split] = split_of(read(location, True), split)
    if data.unlabeled:
        by_split["unlabeled"] += _unlabeled_splits(read(data.unlabeled, False))
    return by_split


def split_of(source: Source, split: str) -> list[SourceSplit]:
    """A source that is named for one purpose gives its split of that name, or else its only one."""
    if split not in source and len(source) > 1:
        raise InputError(f"data.{split} has no {split} split, but {' and '.join(source)}. Name just the images to use.")
    return [source.get(split) or next(iter(source.values()))]


def join(
    name: str, by_split: BySplit, classes: list[str], skip_unreadable: bool, pixel_range: PixelRange = None
) -> ImageTable:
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
    scanned = images.scan()
    domains, domain_names = numbered([content.domains for content in contents])
    groups, group_names = numbered([content.groups for content in contents])
    table = ImageTable(
        name=name,
        images=images,
        hashes=np.array([each.hash for each in scanned], np.int64),
        likeness=np.array([each.likeness for each in scanned], np.int64),
        splits=np.concatenate([np.full(len(content.images), SPLITS.index(split)) for split, content in listed]),
        labels=np.concatenate([each.numbered_as(classes) for each in labels]),
        classes=classes,
        domains=domains,
        domain_names=domain_names,
        groups=groups,
        group_names=group_names,
        channels=1 if all(content.gray for content in contents) else 3,
        pixel_range=pixel_range,
        faults={row: each.fault for row, each in enumerate(scanned) if each.fault},
        likely_groups={
            column: numbered([each.likely_groups.get(column) for each in contents])[0]
            for column in dict.fromkeys(column for content in contents for column in content.likely_groups)
        },
    )
    require_bright([each.brightest for each in scanned], name)
    _warn_of_doubts(table, scanned)
    if table.faults and not skip_unreadable:
        raise InputError(
            f"Cannot read {some(table.unreadable())}. Repair or remove what is damaged, "
            "or leave it out with data.skip_unreadable=true."
        )
    if table.faults:
        warn(f"Leaving out what cannot be read: {some(table.unreadable())}.")
    return table


def find_images(table: ImageTable, rows: Rows, data: DataSettings, passed: Passed = NOTHING) -> ImageTable:
    """Returns a stored table in which `rows` can be opened.

    An image is known by its content. It is looked for at its stored path, and then in each source that `data` names.
    """
    missing, order = np.unique(rows), np.arange(len(table.images))
    pieces: list[Images] = [table.images]
    for candidates in _places_to_look(table, missing, data, passed):
        start = sum(map(len, pieces))
        places = {each.hash: start + place for place, each in enumerate(candidates.scan()) if not each.fault}
        found = np.isin(table.hashes[missing], list(places))
        order[missing[found]] = [places[each] for each in table.hashes[missing[found]].tolist()]
        missing = missing[~found]
        pieces.append(candidates)
        if not len(missing):
            return replace(table, images=Joined(pieces, order))
    raise InputError(
        f"{len(missing):,} of the run's images have changed or are gone, such as {table.name_of(missing[0])}. "
        "Name the original data in data.source or, to evaluate, other images in data.test."
    )


def _places_to_look(table: ImageTable, rows: Rows, data: DataSettings, passed: Passed) -> Iterator[Images]:
    yield Files([path for path in map(table.images.name, rows) if Path(path).is_absolute()], table.pixel_range)
    data = data.model_copy(update={"pixel_range": table.pixel_range})
    for location in (data.source, data.test, data.val, data.unlabeled):
        if isinstance(location, str):
            yield from (each.images for each in read_source(location, data, passed, labeled=False).values())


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
