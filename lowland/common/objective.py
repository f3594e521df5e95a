"""An objective looks at the batch once, fixes its targets, and hands back a pure loss of the logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lowland.common.context import Context
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.settings import Part

Terms = dict[str, Tensor]


class PseudoLabels(NamedTuple):
    """For each unlabeled image, its guessed class, and its weight in the loss: 0 where it is rejected."""

    classes: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Goal:
    """What a step minimizes: the sum of `terms`, given the logits of `views` in all processes."""

    views: Sequence[Tensor]
    terms: Callable[[Tensor], Terms]
    pseudo_labels: PseudoLabels | None = None
    restarts_optimizer: bool = False
    """For a step at which the loss changes its scale."""


class Objective(Part):
    needs_strong_views: ClassVar[bool] = False
    needs_features: ClassVar[bool] = False
    """Whether each row that its terms get goes on, after the logits, with the features that the head took in."""
    compares_domains: ClassVar[bool] = False

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        """Called once a step. `clean` runs the model on `clean_views`."""
        raise NotImplementedError

    def clean_views(self, batch: Batch) -> list[Tensor]:
        """The images that local inconsistency covers."""
        return batch.labeled + batch.weak

    def predictions(self, outputs: Tensor) -> Tensor:
        """The logits whose softmax local inconsistency compares."""
        return outputs


class SelfSupervised(Objective):
    """It trains the model without its head, on two like views of each image. A linear probe then becomes the head."""

    uses_unlabeled = True
    needs_strong_views = True

    def projector(self, features: int) -> nn.Module:
        """What takes the head's place in training."""
        raise NotImplementedError


class Erm(Objective):
    """Cross-entropy on the labeled images alone."""

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        return Goal(batch.labeled, lambda logits: {"labeled": cross_entropy(logits, batch.labels)})
