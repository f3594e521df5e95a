"""A run's last checkpoint, and the one before it in case that is damaged."""

import io
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lowland.run.folder import migrate
from lowland.utils.files import replacing
from lowland.utils.messages import InputError, warn


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.last = folder / "checkpoint.pt"
        self.previous = folder / "checkpoint.previous.pt"

    def write(self, state: dict[str, Any]) -> None:
        content = io.BytesIO()  # torch would report a full disk as a fault of its own
        torch.save(migrate.stamped(state), content)
        with replacing(self.last) as file:
            file.write(content.getbuffer())
            if self.last.exists():
                self.last.replace(self.previous)

    def read(self, parts: Mapping[str, Any], settings: Any) -> dict[str, Any]:
        """Returns the newest whole state of the run with these parts and settings, which is empty if it has none."""
        present = [path for path in (self.last, self.previous) if path.exists()]
        for path in present:
            if (state := _load(path)) is not None:
                if path != present[0]:
                    warn(f"{self.last} is damaged. Going on from the checkpoint before it.")
                    self.last.replace(self.last.with_suffix(".damaged"))  # or the next save would keep it as the spare
                return migrate.checkpoint(state, path, {name: part.kind for name, part in parts.items()}, settings)
        if present:
            raise InputError(
                f"No checkpoint is whole: {' and '.join(map(str, present))}. Restore one from a copy, "
                "or delete what is damaged to start the run again."
            )
        return {}


def _load(path: Path) -> Any:
    try:
        # torch writes checksums, but does not check them. It warns that it checks sparse tensors.
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            return None if archive.testzip() else torch.load(path, "cpu", weights_only=True)
    except Exception:  # damage can surface as almost any error
        return None
