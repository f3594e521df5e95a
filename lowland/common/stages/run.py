"""Where a run takes place, and what it found in its folder."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch

from lowland.common.data.table import ImageTable
from lowland.common.runs.run_folder import RunFolder, StoredData
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    device: torch.device
    distributed: DistributedContext = SINGLE_PROCESS
    table: ImageTable | None = None
    """The recipe's data, where the caller has read it already."""
    stored: StoredData | None = None
    """The images and roles of a run that has begun before."""
    checkpoint: dict[str, Any] | None = None
    started: float = field(default_factory=time.monotonic)

    def seconds(self) -> float:
        """Returns how long it has taken so far, over all its starts."""
        before = self.checkpoint["seconds"] if self.checkpoint else 0.0
        return before + time.monotonic() - self.started
