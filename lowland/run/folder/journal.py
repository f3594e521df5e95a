"""Where a run's numbers, pictures and checkpoints go while it is under way."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowland.common.data.batches import Batches
from lowland.models.scoring import Answers
from lowland.utils.meter import Metrics


@dataclass
class Journal:
    """Keeps nothing. It serves the folds of a cross-validation, and every process but the main one."""

    signals: Sequence[int] = ()
    """Those that have asked the job to end so far."""

    def recipe(self, keys: dict[str, Any]) -> None: ...

    def numbers(self, step: int, metrics: Metrics, classes: Sequence[str] = ()) -> None: ...

    def scores(self, scores: dict[str, float], step: int) -> None: ...

    def views(self, batches: Batches) -> None: ...

    def confusions(self, answers: Answers, classes: list[str], step: int) -> None: ...

    def save(self, state: dict[str, Any]) -> None: ...

    def last_checkpoint(self) -> Path | None: ...

    def close(self) -> None: ...
