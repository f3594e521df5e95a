"""The files of a run."""

import errno
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.split import Split
from lowland.common.data.table import ImageTable
from lowland.common.evaluation.calibration import HeldOut
from lowland.common.runs.checkpoints import Checkpoints
from lowland.common.runs.result import METRICS, Result
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError
from lowland.common.utils.stored import FORMAT, PARTIAL, read_json, replacing, without_format, write_json


class Measured(TypedDict):
    """What `measures.json` holds under each measure's name."""

    value: float
    images: int
    """The most that it took of each domain."""
    probes: int


class SavedModel(NamedTuple):
    weights: dict[str, Tensor]
    preprocessing: Preprocessing
    timm_args: dict[str, Any] | None = None
    """For a model from a repository, all that timm needs to build it without that."""


def _checksum(weights: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(weights):
        digest.update(weights[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def folders_below(root: Path) -> list[Path]:
    """It and every folder in it, through links too, each once."""
    found: dict[Path, Path] = {}
    for folder, subfolders, _ in os.walk(root, followlinks=True):
        subfolders.sort()
        if found.setdefault(Path(folder).resolve(), Path(folder)) != Path(folder):
            subfolders.clear()
    return list(found.values())


def folders_below_all(roots: list[Path]) -> list[Path]:
    if missing := [root for root in roots if not root.is_dir()]:
        raise InputError(f"There is no folder {missing[0]}. Name a run's folder, or one that has runs below it.")
    return sorted({folder.resolve() for root in roots for folder in folders_below(root)})


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.split = path / "split.json"
        self.metrics = path / METRICS
        self.model = path / "model.safetensors"
        self.pickle = path / "model.pkl"
        self.result = path / "result.json"
        self.held_out = path / "held_out.json"
        self.measures = path / "measures.json"
        self.checkpoints = Checkpoints(path)
        self.plan = path / "plan.json"
        self.log = path / "train.log"

    def require_free(self) -> None:
        """Refuses a folder that is not a run and holds somebody's files."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Choose a folder with --out.")
        if self.config.exists() or self.plan.exists() or not self.path.exists():
            return
        if any(path.suffix != PARTIAL and not path.name.startswith(".") for path in self.path.iterdir()):
            raise InputError(f"{self.path} is not empty, and holds no run. Choose another folder with --out.")

    def create(self, flag: str = "--out") -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another with {flag}.") from error

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other writers out. A run that never starts leaves no folder."""
        new = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.create()
        # The system frees a POSIX lock when its process dies, and loader workers do not inherit it.
        with (lock := self.path / ".lock").open("w") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(
                        f"Another process is training in {self.path}. Wait for it, or choose another --out."
                    ) from None
                warn(f"{self.path} cannot be locked ({error.strerror}), so do not start this run twice at once.")
            try:
                yield
            finally:
                if not self.config.exists():
                    with suppress(OSError):
                        lock.unlink()
                        for path in new:
                            path.rmdir()

    def write_config(self, text: str) -> None:
        with replacing(self.config) as file:
            file.write(text.encode())

    def write_split(self, split: Split, description: dict[str, Any]) -> None:
        write_json(self.split, description | {role: rows.tolist() for role, rows in vars(split).items()})

    def read_split(self) -> dict[str, Any] | None:
        stored = read_json(self.split) if self.split.exists() else None
        if stored is not None and (missing := {"fingerprint", "classes", *Split.roles()} - stored.keys()):
            raise InputError(f"{self.split} is damaged: it lacks '{min(missing)}'. Restore it from a copy.")
        return stored

    def split_of(self, stored: dict[str, Any] | None, table: ImageTable) -> Split | None:
        """The split that `read_split` found, which must be of this very data."""
        if stored is None:
            return None
        if stored["fingerprint"] != table.fingerprint:
            raise InputError(
                f"The data is not what the run in {self.path} started on: its fingerprint was {stored['fingerprint']} "
                f"and is {table.fingerprint}. Name the original data, or start a new run with --out."
            )
        return Split(**{role: np.array(stored[role], np.int64) for role in Split.roles()})

    def finish(self, model: SavedModel, result: Result, held_out: HeldOut | None) -> None:
        # One key, because several come out in any order. Hugging Face tools claim the key `format` for themselves.
        about = asdict(model.preprocessing) | ({"timm": model.timm_args} if model.timm_args else {})
        packed = {name: each.to("cpu", copy=True).contiguous() for name, each in model.weights.items()}
        metadata = {"lowland": json.dumps({"format": FORMAT} | about | {"checksum": _checksum(packed)})}
        with replacing(self.model) as file:
            file.write(safetensors.torch.save(packed, metadata))
        self.checkpoints.previous.unlink(missing_ok=True)
        if held_out:
            write_json(self.held_out, {key: np.asarray(value).tolist() for key, value in vars(held_out).items()})
        optional = ("cross_validation", "adapted_to")
        write_json(self.result, {key: value for key, value in asdict(result).items() if value or key not in optional})

    def require_model(self) -> None:
        if not self.config.is_file():
            raise InputError(f"{self.path} holds no run. Name the folder that has the run's config.yaml.")
        if not self.model.is_file():
            raise InputError(
                f"{self.path} has no {self.model.name} yet. If you trust its recipe, which may name code to run, "
                f"finish it: lowland train {self.config} --out {self.path}"
            )

    def read_model(self) -> SavedModel:
        try:
            with safetensors.safe_open(self.model, "pt") as file:
                stored = without_format(json.loads((file.metadata() or {}).get("lowland", "{}")), self.model)
            weights = safetensors.torch.load_file(self.model)
            if stored.get("checksum", checksum := _checksum(weights)) != checksum:
                raise safetensors.SafetensorError("its weights are not those that were saved")
        except (safetensors.SafetensorError, json.JSONDecodeError) as error:
            raise InputError(
                f"{self.model} is damaged ({error}). Restore it from a copy, or remove {self.result.name} and give the "
                "run's command again, which saves it afresh from the checkpoint."
            ) from error
        size = stored["size"] if isinstance(stored["size"], int) else tuple(stored["size"])
        return SavedModel(weights, Preprocessing(size, tuple(stored["mean"]), tuple(stored["std"])), stored.get("timm"))

    def write_pickle(self, content: bytes) -> None:
        with replacing(self.pickle) as file:
            file.write(content)

    def read_pickle(self) -> bytes:
        """The module that was passed to `train`, with the weights that it had then."""
        try:
            return self.pickle.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {self.pickle}: {error.strerror}. Restore it from a copy.") from error

    def read_held_out(self) -> HeldOut | None:
        if not self.held_out.exists():
            return None
        stored = read_json(self.held_out)
        return HeldOut(stored.pop("temperature"), **{key: np.array(values) for key, values in stored.items()})

    def read_result(self) -> Result:
        try:
            return Result(**read_json(self.result)).of_run(self.path)
        except TypeError as error:
            raise InputError(f"{self.result} is damaged. Remove it, and give the run's command again.") from error

    def read_measures(self) -> dict[str, Measured]:
        return read_json(self.measures) if self.measures.exists() else {}

    def add_measures(self, measures: dict[str, Measured]) -> None:
        write_json(self.measures, self.read_measures() | measures)
