"""What a run notes of its origins, so that a later command can tell that they have changed or overlap."""

import base64
import hashlib
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lowland.common.data.images import Rows
from lowland.common.run_settings import RunSettings
from lowland.common.runs.run_folder import RunFolder
from lowland.common.training.trainer import Trainer
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError
from lowland.common.utils.user_code import import_reference, is_reference


def provenance(trainer: Trainer, folder: RunFolder) -> dict[str, Any]:
    """For `split.json`. A resumed run keeps what it noted at first."""
    if stored := folder.read_split():
        return {key: stored[key] for key in ("code", "trained_on") if key in stored}
    seen, start = trainer.table.pixel_hashes[trainer.split.unlabeled], trainer.settings.model.start_from
    seen = np.union1d(seen, _trained_on(RunFolder(Path(start)).read_split() or {}) if start else seen)
    return {"code": _code_of(trainer.settings), "trained_on": base64.b64encode(seen.astype("<i8").tobytes()).decode()}


def warn_of_edited_code(settings: RunSettings, folder: RunFolder) -> None:
    stored = (folder.read_split() or {}).get("code", {})
    for name, digest in _code_of(settings).items() if stored else ():
        if stored.get(name, digest) != digest:
            warn(f"The file of {name} has changed since the run in {folder.path} began. For a new run, change --out.")


def require_unseen(run: RunFolder, trainer: Trainer) -> None:
    """Refuses to start from a run that trained on what this one scores."""
    stored, split, table = run.read_split() or {}, trainer.split, trainer.table
    if stored.get("fingerprint") == table.fingerprint:
        seen = np.union1d(stored["labeled"], np.setdiff1d(stored["unlabeled"], split.unlabeled))  # see data.adapt
        if count := np.isin(split.scored, seen).sum():
            raise InputError(
                f"{run.path} trained on {count:,} of this run's validation and test images. "
                "Give both the same data.split_seed, data.val, data.test, held-out domain and data.adapt."
            )
        if trainer.cross_validates and (count := np.isin(split.labeled, stored["labeled"]).sum()):
            warn(
                f"{run.path} had {count:,} of this run's labels. If it trained on them, cross-validation flatters this "
                "model, and its confidences are too high. Give both runs the same data.val and data.test."
            )
    scored = np.union1d(split.scored, split.labeled) if trainer.cross_validates else split.scored
    if stored.get("fingerprint") == table.fingerprint:  # only what the runs before it saw, and copies, are left
        scored = np.setdiff1d(scored, stored["unlabeled"])
    elif "trained_on" not in stored and stored.get("classes") == table.classes and len(scored):
        warn(f"{run.path} does not say which images it trained on. Make sure that they are not this run's test images.")
    if count := np.isin(table.pixel_hashes[scored], _trained_on(stored)).sum():
        warn(
            f"{run.path} trained on {count:,} of the {len(scored):,} images that this run tests or validates on, so "
            "its scores are too high. Keep the test images in a folder or `split` of their own."
        )


def _trained_on(stored: dict[str, Any]) -> Rows:
    try:
        return np.frombuffer(base64.b64decode(stored.get("trained_on", "")), "<i8")
    except (ValueError, TypeError) as error:
        raise InputError("its split.json is damaged. Restore it from a copy.") from error


def _code_of(settings: RunSettings) -> dict[str, str]:
    """A hash of the file of each `module:name` that the recipe names."""
    digests = {}
    for name in filter(is_reference, [settings.model.name, *settings.parts.values()]):
        with suppress(ImportError, AttributeError, TypeError, OSError):  # a result outlives its code
            source = Path(inspect.getfile(import_reference(name))).read_bytes()
            digests[name] = hashlib.sha256(source).hexdigest()[:16]
    return digests
