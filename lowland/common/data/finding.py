"""From a run's stored table back to its images."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowland.common.data.images import Files, Images, Joined, Pixels, Rows
from lowland.common.data.readers import read_source
from lowland.common.data.scan import THUMBNAIL, stacked_thumbnails
from lowland.common.data.settings import DataSettings
from lowland.common.data.sources.account import Account
from lowland.common.data.table import ImageTable
from lowland.common.utils.errors import InputError
from lowland.common.utils.passed import NOTHING, Passed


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
            source = read_source(location, data, Account(judges=False), passed, labeled=False)
            yield from (each.images for each in source.values())
