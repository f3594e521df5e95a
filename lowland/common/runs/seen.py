"""Which images a stored run has trained on, in any of their forms."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowland.common.data.finding import thumbnails_of
from lowland.common.data.images import Rows
from lowland.common.data.origins import Traces, related_to
from lowland.common.data.settings import DataSettings
from lowland.common.data.table import ImageTable
from lowland.common.runs import migrate
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils.errors import InputError
from lowland.common.utils.yaml_text import parse


def seen_by(
    run: RunFolder, table: ImageTable, trunk_only: bool = False, heirs: tuple[Path, ...] = ()
) -> NDArray[np.bool_]:
    """Returns a mask of the images that share an origin with one that the run, or any that it learned from, trained on.

    Near copies are found for as long as those images are there. Copies and marks are found from the run alone.
    """
    recipe, seen = stored_keys(run), np.zeros(len(table.hashes), bool)
    if not (trunk_only and recipe["model"]["frozen"]):
        seen |= np.isin(table.likeness, () if (likeness := run.trained_on(table)) is None else likeness)
        with suppress(InputError):  # its table and its images are gone
            seen |= _related(run, recipe, table, "pool")
    for start, by_trunk in ((recipe["model"]["start_from"], True), (recipe["data"].get("teacher"), False)):
        if start and Path(start) not in heirs and (earlier := RunFolder(Path(start))).config.exists():
            seen |= seen_by(earlier, table, by_trunk, (*heirs, run.path.resolve()))
    return np.isin(table.origins, table.origins[seen])


def labels_seen_by(run: RunFolder, table: ImageTable) -> NDArray[np.bool_]:
    """Returns a mask of the images that share an origin with one whose label the run trained on."""
    seen = _related(run, stored_keys(run), table, "labeled")
    return np.isin(table.origins, table.origins[seen])


def stored_keys(run: RunFolder) -> dict[str, Any]:
    return migrate.recipe(parse(run.config.read_bytes(), str(run.config)), run.config)


def _related(run: RunFolder, recipe: dict[str, Any], table: ImageTable, role: str) -> NDArray[np.bool_]:
    shared = DataSettings.model_fields.keys() - {"labels"}
    data = DataSettings.model_validate({key: value for key, value in recipe["data"].items() if key in shared})
    if recipe["task"] == "domaingen":
        data = data.model_copy(update={"layout": data.layout or "domain/class"})
    if not (stored := run.read_data(data)):
        return np.zeros(len(table.hashes), bool)
    rows: Rows = np.unique(getattr(stored.split, role))
    if stored.table.fingerprint == table.fingerprint:
        return np.isin(np.arange(len(table.hashes)), rows)
    return related_to(table, Traces.of(stored.table, rows)._replace(thumbnails=thumbnails_of(stored.table, rows, data)))
