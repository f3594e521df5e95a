"""The journal of a run's folder, which writes the same numbers to `metrics.jsonl` and to TensorBoard's charts."""

import json
import os
import re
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
from lowland.models.scoring import Answers
from lowland.run.folder import migrate
from lowland.run.folder.journal import Journal
from lowland.run.folder.run_folder import RunFolder
from lowland.utils.messages import warn
from lowland.utils.meter import Metrics

MOST_CURVES = 20
PERCENTILES = {"lowest": 0, "10th percentile": 10, "median": 50, "90th percentile": 90, "highest": 100}
CHARTS = {
    "Evaluation": {
        "Accuracy": "(raw_)?accuracy/.*",
        "Validation and test loss": "held_out_loss/.*",
        "Test accuracy by class": "by_class/class_accuracy/test/.*",
        "Test predictions by class": "by_class/predictions/test/.*",
        "Validation accuracy by class": "by_class/class_accuracy/val/.*",
        "Validation predictions by class": "by_class/predictions/val/.*",
    },
    "Pseudo-labels": {
        "Accepted, right, and the largest class": "pseudo_labels/(accepted|accuracy|largest_class)",
        "Confidence and threshold": "pseudo_labels/(confidence|threshold)",
        "All guesses by class": "by_class/pseudo_labels/guesses/.*",
        "Accepted guesses by class": "by_class/pseudo_labels/classes/.*",
    },
    "Optimization": {
        "Loss by term": "loss/.*",
        "Gradient norm by term": "(gradient_norm/.*|optimizer/gradient_norm)",
        "Weight norm": "optimizer/weight_norm",
        "Learning rate": "optimizer/learning_rate",
    },
}
"""By group and title, a pattern for the tags that each chart draws."""
EVENTS = "events.out.tfevents."
MOST_CLASSES_IN_A_MATRIX, MOST_CONFUSIONS = 30, 50
ROW, MOST_DOMAINS = 8, 12  # of the views that are shown


def layout() -> dict[str, dict[str, tuple[str, list[str]]]]:
    """Returns the charts as `add_custom_scalars` takes them."""
    return {
        group: {title: ("Multiline", [f"^{tags}$"]) for title, tags in charts.items()}
        for group, charts in CHARTS.items()
    }


def curves(name: str, values: Sequence[float | None], classes: Sequence[str]) -> dict[str, float]:
    """Returns a scalar for each class that has a value or, where there are too many to draw, their percentiles."""
    known = {index: value for index, value in enumerate(values) if value is not None}
    if len(classes) <= MOST_CURVES:
        return {f"by_class/{name}/{_tag(classes[index], index)}": value for index, value in known.items()}
    found = np.percentile(list(known.values()), list(PERCENTILES.values()))
    return {f"by_class/{name}/{label}": value for label, value in zip(PERCENTILES, found.tolist(), strict=True)}


def _tag(name: str, index: int) -> str:
    """Returns a short, plain name. One that had to change gets the class's number, so that no two are alike."""
    plain = re.sub(r"[^\w .-]", "_", name)[:40]
    return name if plain == name else f"{plain} ({index})"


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
        self._board.add_custom_scalars(layout())

    def numbers(self, step: int, metrics: Metrics, classes: Sequence[str] = ()) -> None:
        with self.folder.metrics.open("a") as file:
            file.write(json.dumps(migrate.stamped({"step": step} | metrics)) + "\n")
        for name, value in metrics.items():
            if isinstance(value, list):
                self._bars(name, [each or 0 for each in value], step)
                if len(value) == len(classes):  # a user's part may log any vector
                    self.scores(curves(name, value, classes), step)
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
