"""What a run starts from: whether that has changed since, and which images it has seen already."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lowland.data.images import Rows
from lowland.data.origins import Traces, related_to
from lowland.data.reading import thumbnails_of
from lowland.data.settings import DataSettings
from lowland.data.split import without
from lowland.data.table import ImageTable
from lowland.models.backbone import Backbone, agree
from lowland.run.experiment import Experiment, Recipe, draw_experiment
from lowland.run.folder import migrate
from lowland.run.folder.run_folder import RunFolder, packed
from lowland.run.registry import TASKS
from lowland.run.stages.backbone import first_backbone
from lowland.utils.messages import InputError, quietly
from lowland.utils.yaml_text import parse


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
    if TASKS[recipe["task"]].settings_class.has_domains:
        data = data.model_copy(update={"layout": data.layout or "domain/class"})
    if not (stored := run.read_data(data)):
        return np.zeros(len(table.hashes), bool)
    rows: Rows = np.unique(getattr(stored.split, role))
    if stored.table.fingerprint == table.fingerprint:
        return np.isin(np.arange(len(table.hashes)), rows)
    return related_to(table, Traces.of(stored.table, rows)._replace(thumbnails=thumbnails_of(stored.table, rows, data)))


def provenance(experiment: Experiment, backbone: Backbone) -> dict[str, Any]:
    """Returns two entries of `split.json`: all images that the run has seen, and the probe of its first weights."""
    seen = experiment.table.likeness[experiment.split.pool]
    for start in filter(None, [experiment.settings.model.start_from, experiment.settings.data.teacher]):
        earlier = RunFolder(Path(start)).trained_on(experiment.table)
        seen = seen if earlier is None else np.concatenate([seen, earlier])
    return {"trained_on": packed(np.unique(seen)), "first_probe": backbone.first_probe}


def changed_inputs(recipe: Recipe, folder: RunFolder) -> str | None:
    """Says which code or first weights are no longer those that the folder's run began with, if any are not."""
    about, model = folder.read_split() or {}, recipe.settings.model
    for name, digest in recipe.code().items():
        if about.get("code", {}).get(name, digest) not in (digest, migrate.earlier_code_digest(name)):
            return f"The code of {name} has changed"
    is_gone = model.start_from and not RunFolder(Path(model.start_from)).model.exists()
    first_probe = about.get("first_probe")
    if not first_probe or is_gone or not (stored := folder.read_data(recipe.settings.data, recipe.passed)):
        return None

    def probe() -> np.ndarray:
        with quietly():
            return np.array(first_backbone(Experiment(recipe, *stored), torch.device("cpu")).first_probe)

    # A model that draws from a generator of its own starts otherwise each time, and tells nothing.
    if not agree(now := probe(), np.array(first_probe)) and agree(now, probe()):
        return f"The weights or the code of {model.start_from or model.name} have changed"
    return None


def draw_split(recipe: Recipe, table: ImageTable) -> Experiment:
    """Gives the images their roles, such that none is scored that the run in `model.start_from` has trained on."""
    experiment = draw_experiment(recipe, table)
    if not recipe.settings.model.start_from:
        return experiment
    start = RunFolder(Path(recipe.settings.model.start_from))
    try:
        start.require_model()
    except InputError as error:
        raise InputError(f"model.start_from: {error}") from error
    seen = np.flatnonzero(seen_by(start, table, trunk_only=True))
    marked = replace(table, seen=seen)
    if np.isin(experiment.split.scored, seen).any():
        with suppress(InputError):
            experiment = draw_experiment(recipe, marked)
    split, keys = experiment.split, stored_keys(start)
    adapted_alike = keys["data"].get("adapt") and recipe.settings.data.target_domains
    if count := np.isin(without(split.scored, split.pool) if adapted_alike else split.scored, seen).sum():
        raise InputError(
            f"{start.path} trained on {count:,} of this run's validation and test images, or on their near copies. "
            "Hold out other images, or give both runs the same data.split_seed, data.val, data.test, held-out domain "
            "and data.adapt."
        )
    # A user's own objective counts as one that takes labels, since it cannot be asked without running its code.
    used_labels = "simclr" not in keys["method"] or keys["model"]["start_from"]
    return replace(experiment, table=marked if used_labels else table)
