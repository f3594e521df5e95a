"""The journal of a run's folder, which writes the same numbers to `metrics.jsonl` and to TensorBoard."""

import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from lowland.common.data.batches import Batches
from lowland.common.evaluation.scores import Answers
from lowland.common.runs import charts, migrate
from lowland.common.runs.journal import Journal
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils.console import warn
from lowland.common.utils.meter import Metrics

EVENTS = "events.out.tfevents."
MOST_CLASSES_IN_A_MATRIX, MOST_CONFUSIONS = 30, 50
ROW, MOST_DOMAINS = 8, 12  # of the views that are shown
_usual_excepthook = threading.excepthook


def _excepthook(failure: threading.ExceptHookArgs) -> None:
    """Hides the traceback of TensorBoard's thread, as on a full disk. The writer's next call raises the same error."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        _usual_excepthook(failure)


threading.excepthook = _excepthook


class FolderJournal(Journal):
    def __init__(
        self, signals: Sequence[int], folder: RunFolder, checkpoint: dict[str, Any], about: Callable[[], dict[str, Any]]
    ) -> None:
        """Drops what was logged after any `checkpoint`. Each new checkpoint also holds what `about` gives."""
        super().__init__(signals)
        self.folder = folder
        self._about = about
        done = checkpoint.get("done", 0)
        if not done:
            for path in self._logs():
                path.unlink()
        elif (log := folder.metrics).exists():
            size = checkpoint["log_sizes"].get(log.name, 0)
            if log.stat().st_size < size:
                warn(f"{log} has been cut short, so it will lack some steps.")
                size = log.read_bytes().rfind(b"\n") + 1
            os.truncate(log, size)
        earlier = sorted(folder.path.glob(f"{EVENTS}*"))
        self._board = SummaryWriter(str(folder.path), purge_step=done + 1 if done else 0)
        # TensorBoard reads the files in the order of their names, which another host's clock may upset.
        if max(folder.path.glob(f"{EVENTS}*")) in earlier:
            for path in earlier:
                path.rename(path.with_name(path.name.replace(EVENTS, f"{EVENTS}0.")))
        self._board.add_custom_scalars(charts.layout())

    def numbers(self, step: int, metrics: Metrics, classes: Sequence[str] = ()) -> None:
        with self.folder.metrics.open("a") as file:
            file.write(json.dumps(migrate.stamped({"step": step} | metrics)) + "\n")
        for name, value in metrics.items():
            if isinstance(value, list):
                self._bars(name, [each or 0 for each in value], step)
                if len(value) == len(classes):  # a user's part may log any vector
                    self.scores(charts.curves(name, value, classes), step)
            else:
                self._board.add_scalar(name, value, step)
        self._board.flush()

    def scores(self, scores: dict[str, float], step: int) -> None:
        """Shows figures in TensorBoard alone."""
        for name, value in scores.items():
            self._board.add_scalar(name, value, step)

    def recipe(self, keys: dict[str, Any]) -> None:
        """Fills the HParams tab. `add_hparams` would make a second run in a subfolder."""
        values = {key: value if isinstance(value, int | float) else str(value) for key, value in keys.items()}
        self._board._get_file_writer().add_summary(hparams_pb(values, trial_id=str(self.folder.path)))
        self._board.flush()

    def views(self, batches: Batches) -> None:
        batch = batches[0]
        for name, views in (("labeled", batch.labeled), ("weak", batch.weak), ("strong", batch.strong)):
            if views:
                self._board.add_image(f"views/{name}", _view_grid(views), 0)

    def confusions(self, answers: Answers, classes: list[str], step: int) -> None:
        for name, own in answers.items():
            self._board.add_text(f"confusion/{name}", confusion_table(own, classes), step)

    def save(self, state: dict[str, Any]) -> None:
        """Writes a checkpoint, once the logs that it goes on from are safely on the disk."""
        self._board.flush()
        for path in self._logs():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        sizes = {path.name: path.stat().st_size for path in self._logs()}
        self.folder.checkpoints.write(state | self._about() | {"log_sizes": sizes})

    def last_checkpoint(self) -> Path | None:
        return last if (last := self.folder.checkpoints.last).exists() else None

    def close(self) -> None:
        """Ends the writer's thread."""
        self._board.close()

    def _bars(self, name: str, heights: list[float], step: int) -> None:
        """Draws a histogram with a bar for each class."""
        places = np.arange(len(heights))
        moments = places @ heights, places**2 @ heights
        self._board.add_histogram_raw(name, -0.5, len(heights) - 0.5, 1, *moments, places + 0.5, heights, step)

    def _logs(self) -> list[Path]:
        return [*self.folder.path.glob(self.folder.metrics.name), *self.folder.path.glob(f"{EVENTS}*")]


def confusion_table(answers: Tensor, classes: list[str]) -> str:
    """Returns Markdown with a row for each true class or, where there are many, for each of the commonest mistakes."""
    counts, numbers = Counter(zip(*answers.tolist(), strict=True)), range(len(classes))
    names = ["".join(each if each.isalnum() else f"&#{ord(each)};" for each in name) for name in classes]
    if len(classes) <= MOST_CLASSES_IN_A_MATRIX:
        header = ["true, by predicted", *names]
        rows = [[names[true], *(str(counts[true, guess]) for guess in numbers)] for true in numbers]
    else:
        header = ["true", "predicted", "images"]
        mistakes = [(true, guess) for (true, guess), _ in counts.most_common() if true != guess]
        rows = [[names[true], names[guess], str(counts[true, guess])] for true, guess in mistakes]
    lines = [header, ["---"] * len(header), *rows[:MOST_CONFUSIONS]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _view_grid(views: list[Tensor]) -> Tensor:
    """The first images of each domain, in whole rows."""
    from torchvision.utils import make_grid  # a run with no steps does without it

    rows = max(1, 4 // len(views))
    images = torch.cat([pixels[: rows * ROW] for pixels in views[:MOST_DOMAINS]]).permute(0, 3, 1, 2)
    return make_grid(images, nrow=ROW, pad_value=255)
