"""The files of a run."""

import base64
import binascii
import json
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import filelock
import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from lowland.data.decoding import PixelRange
from lowland.data.images import Files, Rows
from lowland.data.preprocessing import Preprocessing
from lowland.data.reading import read_table
from lowland.data.settings import DataSettings
from lowland.data.split import Split
from lowland.data.table import ImageTable
from lowland.heads.appearance import Appearance
from lowland.heads.calibration import HeldOut
from lowland.run.folder import migrate
from lowland.run.folder.checkpoints import Checkpoints
from lowland.run.folder.result import METRICS, Result, as_fields
from lowland.run.folder.stored_table import ROLES, read_stored_table, write_table
from lowland.utils.files import PARTIAL, read_json, replacing, write_json
from lowland.utils.hardware import Precision
from lowland.utils.messages import InputError
from lowland.utils.user_code import NOTHING, Passed
from lowland.utils.yaml_text import dump


class StoredData(NamedTuple):
    table: ImageTable
    split: Split


class Measured(TypedDict):
    """What `measures.json` holds under each measure's name."""

    value: float
    images: int
    """The most that it took of each domain."""
    probes: int


class SavedModel(NamedTuple):
    weights: dict[str, Tensor]
    preprocessing: Preprocessing
    pixel_range: PixelRange
    precision: Precision
    timm_args: dict[str, Any] | None = None
    """For a model from a repository, all that timm needs to build it without that."""


def recipe_text(sections: dict[str, Any]) -> str:
    return dump(migrate.stamped(sections))


def packed(hashes: Rows) -> str:
    return base64.b64encode(hashes.astype("<i8").tobytes()).decode()


def _read(path: Path) -> dict[str, Any]:
    return migrate.unstamped(read_json(path), path)


def _write(path: Path, content: dict[str, Any]) -> None:
    write_json(path, migrate.stamped(content))


def _checksum(weights: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(weights):
        digest.update(weights[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.split = path / "split.json"
        self.table = path / "images.parquet"
        self.metrics = path / METRICS
        self.model = path / "model.safetensors"
        self.pickle = path / "model.pkl"
        self.result = path / "result.json"
        self.held_out = path / "held_out.json"
        self.held_out_logits = path / "held_out.safetensors"
        self.appearance = path / "appearance.safetensors"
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
        # The system frees the lock when its process dies, and a forked loader worker does not keep it. On a disk with
        # no flock, the lock is only a file, which another machine cannot tell from that of a killed process.
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Wait for it, or choose another --out. "
                f"If it was killed on another machine, delete {lock.lock_file}."
            ) from None
        try:
            yield
        finally:
            lock.release()
            if not self.config.exists():
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    for path in new:
                        path.rmdir()

    def write_config(self, sections: dict[str, Any]) -> None:
        with replacing(self.config) as file:
            file.write(recipe_text(sections).encode())

    def write_plan(self, content: dict[str, Any]) -> None:
        _write(self.plan, content)

    def read_plan(self) -> dict[str, Any] | None:
        return migrate.plan(read_json(self.plan), self.plan) if self.plan.exists() else None

    def write_data(self, table: ImageTable, split: Split, about: dict[str, Any]) -> None:
        write_table(self.table, table, split)
        _write(self.split, about | {ROLES[field]: rows.tolist() for field, rows in vars(split).items()})

    def read_split(self) -> dict[str, Any] | None:
        stored = _read(self.split) if self.split.exists() else None
        if stored is not None and (missing := {"fingerprint", "classes", *ROLES.values()} - stored.keys()):
            raise InputError(f"{self.split} is damaged: it lacks '{min(missing)}'. Restore it from a copy.")
        return stored

    def read_data(self, data: DataSettings, passed: Passed = NOTHING) -> StoredData | None:
        """Returns the run's images and their roles, or None for a run that has not begun.

        Where the table is missing, it is made again from the sources in `data`, and kept if the folder allows.
        """
        if not (stored := self.read_split()):
            return None
        split = Split(**{field: np.array(stored[role], np.int64) for field, role in ROLES.items()})
        if self.table.exists():
            return StoredData(read_stored_table(self.table), split)
        table = migrate.table(self.config, stored, data, passed)
        with suppress(OSError):
            write_table(self.table, table, split)
        paths = [table.images.name(row) for row in range(len(table.images))]
        return StoredData(replace(table, images=Files(paths, table.pixel_range)), split)

    def require_same_data(self, data: DataSettings, passed: Passed, listed: ImageTable | None) -> None:
        """Refuses sources that no longer hold just what the run began on. `listed` is their table, if it is known."""
        if not (stored := self.read_data(data, passed)):
            return
        try:
            now = migrate.listing_of(self.config, data, passed) or listed or read_table(data, passed)
        except InputError as error:
            raise InputError(f"{error} {self.how_to_finish}" if self.table.exists() else str(error)) from error
        if now.fingerprint != stored.table.fingerprint:
            raise InputError(
                f"The data is not what the run in {self.path} started on: {now.changes_since(stored.table)}. "
                f"For a new run, name another folder in --out. {self.how_to_finish}"
            )

    @property
    def how_to_finish(self) -> str:
        return f"To finish or see that run as it began: lowland train {self.config} --out {self.path}"

    def trained_on(self, table: ImageTable) -> Rows | None:
        """Returns the likeness of the images that its weights have seen, at least of those in `table`, if it says."""
        try:
            return migrate.trained_on(read_json(self.split), table) if self.read_split() else None
        except (binascii.Error, TypeError) as error:
            raise InputError(f"{self.split} is damaged. Restore it from a copy.") from error

    def finish(
        self,
        model: SavedModel,
        result: Result,
        held_out: HeldOut | None,
        logits: Tensor | None,
        appearance: Appearance | None,
    ) -> None:
        weights, addresses = {}, set()
        for name, each in model.weights.items():  # safetensors refuses tensors that share memory
            address = each.untyped_storage().data_ptr()
            weights[name] = each.to("cpu", copy=address in addresses).contiguous()
            addresses.add(address)
        about = asdict(model.preprocessing) | {"pixel_range": model.pixel_range, "precision": model.precision}
        about["checksum"] = _checksum(weights)
        if model.timm_args:
            about["timm"] = model.timm_args
        with replacing(self.model) as file:
            # One key, because several come out in any order. Hugging Face tools claim the key `format` for themselves.
            file.write(safetensors.torch.save(weights, {"lowland": json.dumps(migrate.stamped(about))}))
        self.checkpoints.previous.unlink(missing_ok=True)
        if held_out:
            _write(self.held_out, {key: np.asarray(value).tolist() for key, value in vars(held_out).items()})
        if logits is not None:
            with replacing(self.held_out_logits) as file:
                file.write(safetensors.torch.save({"logits": logits.half().contiguous()}))
        if appearance:
            with replacing(self.appearance) as file:
                file.write(safetensors.torch.save(appearance._asdict()))
        stored = {key.removeprefix("test_"): value for key, value in asdict(result).items() if key != "path"}
        optional = ("cross_validation", "adapted_to", "tested_on", "largest_class", "head", "agreement")
        _write(self.result, {key: value for key, value in stored.items() if value or key not in optional})

    def is_whole(self) -> bool:
        """Whether it has its result and its model, and neither is damaged."""
        with suppress(InputError):
            return bool(self.read_result()) and self.model.exists() and bool(self.read_model())
        return False

    def require_model(self) -> None:
        if not self.config.is_file():
            below = sorted([*self.path.glob(f"*/{self.config.name}"), *self.path.glob(f"*/*/{self.config.name}")])
            example = f", such as {shlex.quote(str(below[0].parent))}" if below else ""
            raise InputError(f"{self.path} holds no run. Name the folder that has the run's config.yaml{example}.")
        if not self.model.is_file():
            raise InputError(
                f"{self.path} has no {self.model.name} yet. If you trust its recipe, which may name code to run, "
                f"finish it: lowland train {self.config} --out {self.path}"
            )

    def read_model(self) -> SavedModel:
        try:
            with safetensors.safe_open(self.model, "pt") as file:
                metadata = json.loads((file.metadata() or {}).get("lowland", "{}"))
            weights = safetensors.torch.load_file(self.model)
            checksum = _checksum(weights)
            stored = migrate.model_metadata(metadata, self.model, self.config, checksum)
            if stored["checksum"] != checksum:
                raise safetensors.SafetensorError("its weights are not those that were saved")
        except (safetensors.SafetensorError, json.JSONDecodeError) as error:
            raise InputError(
                f"{self.model} is damaged ({error}). Restore it from a copy, or give the "
                "run's command again, which saves it afresh from the checkpoint."
            ) from error
        size = stored["size"] if isinstance(stored["size"], int) else tuple(stored["size"])
        preprocessing = Preprocessing(size, tuple(stored["mean"]), tuple(stored["std"]), stored["resize"])
        return SavedModel(weights, preprocessing, stored["pixel_range"], stored["precision"], stored.get("timm"))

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
        stored = migrate.held_out(read_json(self.held_out), self.held_out, bool((self.read_split() or {}).get("val")))
        arrays: dict[str, Any] = {key: np.array(each) for key, each in stored.items() if isinstance(each, list)}
        return HeldOut(**stored | arrays)

    def read_held_out_logits(self) -> Tensor | None:
        """Returns the calibrated logits of the held-out images, if the run stored them."""
        try:
            path = self.held_out_logits
            return safetensors.torch.load_file(path)["logits"].double() if path.exists() else None
        except (safetensors.SafetensorError, KeyError) as error:
            raise InputError(f"{self.held_out_logits} is damaged. Restore it from a copy.") from error

    def read_appearance(self) -> Appearance | None:
        try:
            return Appearance(**safetensors.torch.load_file(self.appearance)) if self.appearance.exists() else None
        except (safetensors.SafetensorError, TypeError) as error:
            raise InputError(f"{self.appearance} is damaged. Restore it from a copy.") from error

    def read_temperature(self) -> float:
        """Returns what calibration divided the saved model's head by."""
        return held_out.temperature if (held_out := self.read_held_out()) else 1.0

    def read_result(self) -> Result:
        try:
            return Result(**as_fields(_read(self.result)), path=self.path)
        except TypeError as error:
            raise InputError(f"{self.result} is damaged. Remove it, and give the run's command again.") from error

    def read_measures(self) -> dict[str, Measured]:
        return _read(self.measures) if self.measures.exists() else {}

    def add_measures(self, measures: dict[str, Measured]) -> None:
        _write(self.measures, self.read_measures() | measures)
