"""Writes the same numbers to `metrics.jsonl` and to TensorBoard."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from lowland.common.meter import Metrics
from lowland.common.run_folder import RunFolder
from lowland.common.stored import FORMAT


class Tracker:
    def __init__(self, folder: RunFolder, sizes: dict[str, int]) -> None:
        """Cuts the logs back to `sizes`, those of the last checkpoint, so that no step is logged twice."""
        self.folder = folder
        for path in self._logs():
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        self._board = SummaryWriter(str(folder.path), flush_secs=10)

    def numbers(self, step: int, metrics: Metrics) -> None:
        with self.folder.metrics.open("a") as file:
            file.write(json.dumps({"format": FORMAT, "step": step} | metrics) + "\n")
        for name, value in metrics.items():
            if isinstance(value, list):
                self._class_histogram(name, np.array(value), step)
            else:
                self._board.add_scalar(name, value, step)

    def recipe(self, keys: dict[str, Any]) -> None:
        """Fills the HParams tab. `add_hparams` would make a second run in a subfolder."""
        values = {key: value if isinstance(value, int | float) else str(value) for key, value in keys.items()}
        self._board._get_file_writer().add_summary(hparams_pb(values, trial_id=str(self.folder.path)))

    def picture(self, name: str, pixels: Tensor | np.ndarray, step: int) -> None:
        self._board.add_image(name, pixels, step, dataformats="HWC")

    def sizes(self) -> dict[str, int]:
        """How long the logs are, once they are safely on the disk."""
        self._board.flush()
        for path in self._logs():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        return {path.name: path.stat().st_size for path in self._logs()}

    def close(self) -> None:
        self._board.close()

    def _logs(self) -> list[Path]:
        return [*self.folder.path.glob(self.folder.metrics.name), *self.folder.path.glob("events.out.tfevents.*")]

    def _class_histogram(self, name: str, shares: np.ndarray, step: int) -> None:
        classes = np.arange(len(shares))
        self._board.add_histogram_raw(
            name, -0.5, len(shares) - 0.5, 1, shares @ classes, shares @ classes**2, classes + 0.5, shares, step
        )


def read_metrics(path: Path) -> list[Metrics]:
    """The whole lines of a log, which may still be growing."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]
