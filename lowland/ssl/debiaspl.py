"""Debiased pseudo-labeling (Wang et al., arXiv 2201.01490).

It subtracts τ log b from the weak views' logits and adds it to the strong ones', with b the running mean prediction.
"""

from typing import Annotated

import torch
from pydantic import NonNegativeFloat

from lowland.common.context import Context, Shifts
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import LogitAdjustment
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Decay, OneOf, Uniform


class DebiasPl(LogitAdjustment):
    """Takes the model's running bias out of the pseudo-labels, and asks a wider margin of the classes it neglects."""

    static = True
    implies = "fixmatch"

    tau: Annotated[NonNegativeFloat, Uniform(0.2, 1.5)] = 0.4
    """The weight of both shifts."""
    momentum: Annotated[Decay, OneOf((0.9, 0.99, 0.999))] = 0.999
    """The momentum of the running mean prediction. A short run needs a lower one."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if not method.objective.uses_unlabeled:
            return "debiaspl does nothing, since the objective makes no pseudo-labels. Name one, such as fixmatch."
        return None

    def shifts(self, batch: Batch, clean: Pass, context: Context) -> Shifts:
        if not batch.weak:
            return Shifts()
        mean = clean.constant[len(batch.labels) :].softmax(1).mean(0)
        before = context.memory.get("prediction", torch.full_like(mean, 1 / len(mean)))
        after = context.memory.running_mean("prediction", mean, before, self.momentum)
        weak, strong = (self.tau * each.clamp(min=1e-12).log() for each in (before, after))
        return Shifts(weak=-weak, strong=strong)
