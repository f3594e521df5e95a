"""Where a run's numbers, pictures and checkpoints go while it is under way."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lowland.common.data.batches import Batches
from lowland.common.evaluation.scores import Answers
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils.meter import Metrics

MOST_CLASSES_IN_A_PICTURE = 1000


class Journal:
    """Keeps nothing. It serves the folds of a cross-validation, and every process but the main one."""

    def __init__(self, signals: Sequence[int] = ()) -> None:
        self.signals = signals
        """Those that have asked the job to end so far."""

    def recipe(self, keys: dict[str, Any]) -> None: ...

    def numbers(self, step: int, metrics: Metrics) -> None: ...

    def views(self, batches: Batches) -> None: ...

    def confusions(self, answers: Answers, classes: list[str], step: int) -> None: ...

    def save(self, state: dict[str, Any]) -> None: ...

    def last_checkpoint(self) -> Path | None: ...

    def close(self) -> None: ...


class FolderJournal(Journal):
    def __init__(
        self,
        signals: Sequence[int],
        folder: RunFolder,
        checkpoint: dict[str, Any] | None,
        about: Callable[[], dict[str, Any]],
    ) -> None:
        """Goes on from where the logs stood at `checkpoint`. Each new checkpoint also holds what `about` gives."""
        from lowland.common.runs.tracking import MetricsLogger  # TensorBoard takes a second to import

        super().__init__(signals)
        self._checkpoints = folder.checkpoints
        self._about = about
        sizes, done = (checkpoint["log_sizes"], checkpoint["done"]) if checkpoint else ({}, 0)
        self._logger = MetricsLogger(folder, sizes, done)

    def recipe(self, keys: dict[str, Any]) -> None:
        self._logger.recipe(keys)

    def numbers(self, step: int, metrics: Metrics) -> None:
        self._logger.numbers(step, metrics)

    def views(self, batches: Batches) -> None:
        from lowland.common.runs.pictures import view_grid  # so does matplotlib

        batch = batches[0]
        for name, views in (("labeled", batch.labeled), ("weak", batch.weak), ("strong", batch.strong)):
            if views:
                self._logger.picture(f"views/{name}", view_grid(views), 0)

    def confusions(self, answers: Answers, classes: list[str], step: int) -> None:
        if answers and len(classes) <= MOST_CLASSES_IN_A_PICTURE:
            from lowland.common.runs.pictures import confusion_picture

            for name, own in answers.items():
                self._logger.picture(f"confusion/{name}", confusion_picture(own, classes), step)

    def save(self, state: dict[str, Any]) -> None:
        self._checkpoints.write(state | self._about() | {"log_sizes": self._logger.sizes()})

    def last_checkpoint(self) -> Path | None:
        return self._checkpoints.last if self._checkpoints.last.exists() else None

    def close(self) -> None:
        self._logger.close()
