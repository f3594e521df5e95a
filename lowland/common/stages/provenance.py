"""What a run starts from: whether that has changed since, and which images it has seen already."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowland.common.data.split import without
from lowland.common.data.table import ImageTable
from lowland.common.experiment import Experiment, draw_experiment
from lowland.common.models.backbone import Backbone, agree
from lowland.common.recipe import Recipe
from lowland.common.runs.run_folder import RunFolder, packed
from lowland.common.runs.seen import seen_by, stored_keys
from lowland.common.stages.backbone import first_backbone
from lowland.common.utils.console import quietly
from lowland.common.utils.errors import InputError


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
        if about.get("code", {}).get(name, digest) != digest:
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


def draw_unseen(recipe: Recipe, table: ImageTable) -> Experiment:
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
