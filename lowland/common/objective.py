"""An objective looks at the batch once, fixes its targets, and hands back a pure loss of the logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.data.batches import Batch
from lowland.common.passes import Pass
from lowland.common.settings import Part

Terms = dict[str, Tensor]


class PseudoLabels(NamedTuple):
    """For each unlabeled image, its guessed class, and its weight in the loss: 0 where it is rejected."""

    classes: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Goal:
    """What a step minimizes: the sum of `terms`, given the logits of `views`."""

    views: Sequence[Tensor]
    terms: Callable[[Tensor], Terms]
    pseudo_labels: PseudoLabels | None = None


class Objective(Part):
    needs_strong_views: ClassVar[bool] = False

    def goal(self, batch: Batch, clean: Pass) -> Goal:
        """Called once a step. `clean` runs the model on the labeled images and then the weak views."""
        raise NotImplementedError


class Erm(Objective):
    """Cross-entropy on the labeled images alone."""

    def goal(self, batch: Batch, clean: Pass) -> Goal:
        return Goal(batch.labeled, lambda logits: {"labeled": cross_entropy(logits, batch.labels)})
