"""From the sources that a recipe names to its table of images."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lowland.common.data.benchmarks import is_benchmark
from lowland.common.data.images import UNKNOWN
from lowland.common.data.joining import BySplit, join
from lowland.common.data.names import require_one_spelling, spelled_as, warn_of_odd_classes
from lowland.common.data.origins import Traces, origins_of
from lowland.common.data.readers import read_source
from lowland.common.data.settings import DataSettings
from lowland.common.data.sources.account import Account
from lowland.common.data.sources.base import Categories, Source, SourceSplit
from lowland.common.data.table import OTHER, SPLITS, ImageTable, other_in
from lowland.common.utils.console import note
from lowland.common.utils.errors import InputError, some
from lowland.common.utils.passed import NOTHING, Passed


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
