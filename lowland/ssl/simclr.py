"""SimCLR (Chen et al., arXiv 2002.05709).

A two-layer projector takes the head's place. Each view must pick its partner from all other views of the batch, by
their cosines over `temperature`. `iam` and `iam-s` compare these same distributions. Each evaluation fits a logistic
regression to the labeled images' standardized features, with the penalty ‖W‖²/2 against the summed loss.
"""

from typing import TYPE_CHECKING, Annotated

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from lowland.common.context import Context
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, Terms
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.settings import OneOf
from lowland.data.settings import DataSettings

if TYPE_CHECKING:
    from lowland.common.data.augment import Views

EMBEDDING = 128
NEVER = -1e4  # a logit whose probability is 0. With -inf, the KL would be NaN.


class SimClr(Objective):
    """Learns without labels, by matching each view to the other view of its image. A linear probe scores it."""

    static = True
    uses_labels = False
    uses_unlabeled = True
    needs_strong_views = True

    temperature: Annotated[PositiveFloat, OneOf((0.1, 0.2, 0.5, 1.0))] = 0.5
    """What the cosines between views are divided by."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if needing := [key for key in ("label_smoothing", "track_curvature") if getattr(settings, key)]:
            return f"simclr trains on no labels, so {needing[0]} has no meaning. Drop it."
        return None

    def augmentation(self, data: DataSettings, channels: int) -> "Views":
        """The weak and the strong view are drawn alike."""
        from lowland.common.data.augment import Views, contrastive, custom_views  # it takes seconds to import

        if data.augment is not None:
            return custom_views(data.augment, None)
        return Views(contrastive(data.size, bool(data.flip), channels), strong=None, resize_first=False)

    def projector(self, features: int) -> nn.Module:
        return nn.Sequential(nn.Linear(features, features), nn.ReLU(), nn.Linear(features, EMBEDDING))

    def clean_views(self, batch: Batch, context: Context) -> list[Tensor]:
        return batch.weak + batch.strong

    def predictions(self, outputs: Tensor) -> Tensor:
        """For each view, a logit for each other view."""
        directions = normalize(outputs)
        itself = torch.eye(len(outputs), dtype=torch.bool, device=outputs.device)
        return (directions @ directions.T / self.temperature).masked_fill(itself, NEVER)

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        def terms(outputs: Tensor) -> Terms:
            partners = torch.arange(len(outputs), device=outputs.device).roll(len(outputs) // 2)
            return {"contrastive": cross_entropy(self.predictions(outputs), partners)}

        return Goal(clean.views, terms)
