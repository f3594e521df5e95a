"""Logit adjustment (Menon et al., arXiv 2007.07314)."""

import math
from typing import Annotated

from pydantic import NonNegativeFloat

from lowland.common.context import Context, Counts, Scheduled, Shifts
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import LogitAdjustment
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Uniform


class LogitAdjust(LogitAdjustment):
    """Adds the log of each class's share of the labels in the labeled loss, so the plain logits favor no class."""

    static = True

    tau: Annotated[NonNegativeFloat, Uniform(0.2, 1.5)] = 1.0
    """The weight of the shift."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if settings.data.balanced:
            return "logitadjust and data.balanced each make up for rare classes, and both would overshoot. Drop one."
        return None

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"shift": [self.tau * math.log(max(1, count) / counts.labeled) for count in counts.by_class]}, None

    def shifts(self, batch: Batch, clean: Pass, context: Context) -> Shifts:
        return Shifts(labeled=context.scalars["shift"])
