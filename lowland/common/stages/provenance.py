"""What a run notes of its origins, so that a later command can tell that they have changed or overlap."""

from pathlib import Path
from typing import Any

import numpy as np

from lowland.common.data.split import without
from lowland.common.experiment import Experiment
from lowland.common.run_settings import RunSettings
from lowland.common.runs.run_folder import RunFolder, packed
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError
from lowland.common.utils.user_code import code_digest


def provenance(experiment: Experiment) -> dict[str, Any]:
    """Returns for `split.json` the hashes of the user's code, and of all images that the weights have seen."""
    seen = experiment.table.likeness[experiment.split.pool]
    if start := experiment.settings.model.start_from:
        earlier = RunFolder(Path(start)).trained_on(experiment.table)
        seen = seen if earlier is None else np.concatenate([seen, earlier])
    return {"code": _code_of(experiment.settings), "trained_on": packed(np.unique(seen))}


def warn_of_edited_code(settings: RunSettings, folder: RunFolder) -> None:
    stored = (folder.read_split() or {}).get("code", {})
    for name, digest in _code_of(settings).items():
        if stored.get(name, digest) != digest:
            warn(f"The file of {name} has changed since the run in {folder.path} began. For a new run, change --out.")


def require_unseen(start: RunFolder, experiment: Experiment) -> None:
    """Refuses to start from a run that trained on what this one scores."""
    stored, split, table = start.read_split() or {}, experiment.split, experiment.table
    scored = np.union1d(split.scored, split.labeled) if experiment.cross_validates else split.scored
    if stored.get("fingerprint") == table.fingerprint:
        pool = np.array(stored["unlabeled"], np.int64)
        seen = np.union1d(stored["labeled"], without(pool, split.pool))  # both may adapt to the same images
        if count := np.isin(split.scored, seen).sum():
            raise InputError(
                f"{start.path} trained on {count:,} of this run's validation and test images. "
                "Give both the same data.split_seed, data.val, data.test, held-out domain and data.adapt."
            )
        if experiment.cross_validates and (count := np.isin(split.labeled, stored["labeled"]).sum()):
            warn(
                f"{start.path} had {count:,} of this run's labels. If it trained on them, cross-validation flatters "
                "this model, and its confidences are too high. Give both runs the same data.val and data.test."
            )
        scored = without(scored, pool)  # only what the runs before it saw, and copies, are left

    trained_on = start.trained_on(table)
    if trained_on is None:
        if stored.get("classes") == table.classes and len(scored):
            warn(f"{start.path} does not say which images it trained on. Make sure that none is a test image here.")
    elif count := np.isin(table.likeness[scored], trained_on).sum():
        warn(
            f"{start.path} trained on {count:,} of the {len(scored):,} images that this run tests or validates on, so "
            "its scores are too high. Keep the test images in a folder or `split` of their own."
        )


def _code_of(settings: RunSettings) -> dict[str, str]:
    return {name: digest for name in (settings.model.name, *settings.parts.values()) if (digest := code_digest(name))}
