"""Writes the same numbers to `metrics.jsonl` and to TensorBoard."""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer import event_file_writer
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from lowland.common.data.images import Pixels
from lowland.common.runs import migrate
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils.console import warn
from lowland.common.utils.meter import Metrics


class MetricsLogger:
    """It writes at once. SummaryWriter does so from a thread, which meets a full disk with a traceback of its own."""

    def __init__(self, folder: RunFolder, sizes: dict[str, int], done: int = 0) -> None:
        """Cuts the logs back to `sizes`, those of the checkpoint after `done` steps, so no step is logged twice."""
        self.folder = folder
        for path in self._logs():
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
            elif path == folder.metrics and path.stat().st_size < sizes[path.name]:
                warn(f"{path} has been cut short, so it will lack some steps.")
                os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
        # A new file each time, because an open TensorBoard does not read one again that was cut back. Its own writer
        # makes it, since that is how W&B's `sync_tensorboard` learns of a log.
        earlier = set(self._logs())
        event_file_writer.EventFileWriter(str(folder.path)).close()
        (self._events,) = set(self._logs()) - earlier
        # They are read in the order of their names, which another host's clock, or its name, may upset.
        if (last := max({self._events, *earlier} - {folder.metrics})) != self._events:
            self._events = self._events.rename(f"{last}.1")
        # At each start but the first, a TensorBoard that was left open drops what it has from this step on.
        start = SessionLog(status=SessionLog.START)
        self._write([Event(wall_time=time.time(), step=done + 1 if done else 0, session_log=start)])

    def numbers(self, step: int, metrics: Metrics) -> None:
        with self.folder.metrics.open("a") as file:
            file.write(json.dumps(migrate.stamped({"step": step} | metrics)) + "\n")
        self._show(step, [_summary(name, value) for name, value in metrics.items()])

    def recipe(self, keys: dict[str, Any]) -> None:
        """Fills the HParams tab."""
        values = {key: value if isinstance(value, int | float) else str(value) for key, value in keys.items()}
        self._show(0, [hparams_pb(values, trial_id=str(self.folder.path))])

    def picture(self, name: str, pixels: Pixels, step: int) -> None:
        self._show(step, [summary.image(name, pixels, dataformats="HWC")])

    def sizes(self) -> dict[str, int]:
        """How long the logs are, once they are safely on the disk."""
        for path in self._logs():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        return {path.name: path.stat().st_size for path in self._logs()}

    def _logs(self) -> list[Path]:
        return [*self.folder.path.glob(self.folder.metrics.name), *self.folder.path.glob("events.out.tfevents.*")]

    def _show(self, step: int, summaries: list[Any]) -> None:
        self._write([Event(wall_time=time.time(), step=step, summary=one) for one in summaries])

    def _write(self, events: list[Event]) -> None:
        with self._events.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _summary(name: str, value: float | list[float]) -> Any:
    """A list is each class's share."""
    if not isinstance(value, list):
        return summary.scalar(name, value)
    classes = np.arange(len(value))
    return summary.histogram_raw(
        name, -0.5, len(value) - 0.5, 1, value @ classes, value @ classes**2, classes + 0.5, value
    )
