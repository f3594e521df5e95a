"""Reads a recipe's sources into its table of images, and finds the images of a stored table again."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowland.data.benchmarks import is_benchmark
from lowland.data.decoding import require_contrast
from lowland.data.images import THUMBNAIL, UNKNOWN, Files, Images, Joined, Pixels, Rows, Scanned, stacked_thumbnails
from lowland.data.origins import Traces, origins_of
from lowland.data.readers import read_source
from lowland.data.settings import DataSettings
from lowland.data.sources.base import Categories, Source, SourceSplit
from lowland.data.sources.listing import Account
from lowland.data.sources.marks import follows, kind_of, mark, names_the_classes, origins_in
from lowland.data.sources.names import require_one_spelling, spelled_as, warn_of_odd_classes
from lowland.data.table import OTHER, SPLITS, ImageTable, other_in
from lowland.utils.messages import InputError, counted, note, some, warn
from lowland.utils.user_code import NOTHING, Passed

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
    for split in np.unique(table.splits) if account.strict else ():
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


def read_table(
    data: DataSettings, passed: Passed = NOTHING, labeled: bool = True, account: Account | None = None
) -> ImageTable:
    """Lists and scans a recipe's images. Unless `labeled`, the source need have no labels, and no class folders."""
    account = account or Account()
    by_split = gather(data, lambda place, labeled: read_source(place, data, account, passed, labeled), labeled)
    _require_named_group(data, by_split)
    classes = _classes_of(data, by_split)
    if len(classes) < 2 and labeled:
        raise InputError(
            f"A classifier needs at least 2 classes, but {data.source} has {some(classes) or 'no labels'}. "
            "Check the path, name the labels' column in data.columns.label, or list the classes in data.classes."
        )
    table = join(by_split, classes, data, account)
    require_one_spelling(classes, "class")
    require_one_spelling(table.domain_names, "domain")
    warn_of_odd_classes(classes)
    tell_of_left_out(account, table)
    rows = np.arange(len(table.marks))
    if is_benchmark(table, data) and data.group in (None, "auto"):
        no_groups = np.full(len(rows), UNKNOWN)
        table = replace(table, is_benchmark=True, marks=[()] * len(rows), groups=no_groups, group_names=[])
    return replace(table, origins=origins_of(Traces.of(table, rows), by_look=labeled and not table.is_benchmark))


def _classes_of(data: DataSettings, by_split: BySplit) -> list[str]:
    """Returns the named classes, or else those of the training images."""
    labels = by_split["train"][0].labels
    classes = with_other(sorted(data.words) or labels.names, by_split)
    if unknown := [f"'{name}'" for name in spelled_as(labels, classes).used() if name not in classes]:
        raise InputError(
            f"{data.source} has labels that data.classes lacks: {some(unknown)}. Add them there, spell them as in "
            f"{some(classes, 10)}, or label those images `{OTHER}`."
        )
    return classes


def with_other(classes: list[str], by_split: BySplit) -> list[str]:
    """Adds `other` to the classes if any image has that label, since no training image need have it."""
    used = [name for contents in by_split.values() for each in contents for name in each.labels.used()]
    return [*classes, OTHER] if other_in(classes) is None and other_in(used) is not None else classes


def tell_of_left_out(account: Account, table: ImageTable) -> None:
    if reasons := left_out(account, table):
        counts = (f"{reason} ({len(paths):,})" for reason, paths in reasons.items())
        note(f"Leaving out {', '.join(counts)}. `lowland check` lists them.")


def left_out(account: Account, table: ImageTable) -> dict[str, list[str]]:
    """Returns, by reason, the files and folders under the sources that have no row in the table."""
    return account.by_reason(set(map(table.images.name, range(len(table.images)))) if account.images else set())


def _require_named_group(data: DataSettings, by_split: BySplit) -> None:
    if data.group in (None, "auto"):
        return
    if not by_split["train"][0].groups:
        raise InputError(f"data.group: {data.source} has no column '{data.group}'. Name a column of a manifest.")
    if lacking := [split for split in ("val", "test") if not all(part.groups for part in by_split[split])]:
        raise InputError(
            f"The {lacking[0]} images have no column '{data.group}', so data.group cannot keep them apart from the "
            "training images. List them in a manifest with that column, whose cells may be empty."
        )


def gather(data: DataSettings, read: Callable[[str, bool], Source], labeled: bool = True) -> BySplit:
    """Sorts the images of all a recipe's sources by split. `read` gets a location, and whether it has labels."""
    source = read(data.source, labeled)
    if "train" not in source:
        raise InputError(f"{data.source} has no training images, only: {', '.join(source)}.")
    by_split = {split: [source[split]] if split in source else [] for split in SPLITS}
    for split, location in (("val", data.val), ("test", data.test)):
        if isinstance(location, str):
            by_split[split] = split_of(read(location, True), split)
    for location in data.unlabeled_sources:
        by_split["unlabeled"] += _unlabeled_splits(read(location, False))
    return by_split


def split_of(source: Source, split: str) -> list[SourceSplit]:
    """Returns the source's split of that name, or else its only split."""
    if split not in source and len(source) > 1:
        raise InputError(f"data.{split} has no {split} split, but {' and '.join(source)}. Name just the images to use.")
    return [source.get(split) or next(iter(source.values()))]


def _unlabeled_splits(source: Source) -> list[SourceSplit]:
    """Returns a source's training and unlabeled images, without their labels."""
    kept = [source[split] for split in ("train", "unlabeled") if split in source]
    if not kept:
        raise InputError(f"data.unlabeled has only {' and '.join(source)} images, and those are never trained on.")
    return [replace(content, labels=Categories.unknown(len(content.images))) for content in kept]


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


def thumbnails_of(table: ImageTable, rows: Rows, data: DataSettings) -> Pixels:
    """Returns the thumbnails of a stored table's `rows`. That of an image that is gone is blank."""
    wanted, found = table.hashes[rows].tolist(), dict[int, bytes]()
    with suppress(InputError):
        for candidates in _places_to_look(table, rows, data, NOTHING):
            found |= {each.hash: each.thumbnail for each in candidates.scan()}
            if found.keys() >= set(wanted):
                break
    return stacked_thumbnails([found.get(each, bytes(THUMBNAIL**2)) for each in wanted])


def _places_to_look(table: ImageTable, rows: Rows, data: DataSettings, passed: Passed) -> Iterator[Images]:
    yield Files([path for path in map(table.images.name, rows) if Path(path).is_absolute()], table.pixel_range)
    data = data.model_copy(update={"pixel_range": table.pixel_range})
    for location in (data.source, data.test, data.val, *data.unlabeled_sources):
        if isinstance(location, str):
            source = read_source(location, data, Account(strict=False), passed, labeled=False)
            yield from (each.images for each in source.values())
