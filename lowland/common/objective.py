"""A loss looks at the batch once, fixes its targets, and hands back a pure function of the model's outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lowland.common.context import Context, Shifts, shifted
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.part import Method, Part
from lowland.common.run_settings import RunSettings
from lowland.data.settings import DataSettings
from lowland.utils.messages import InputError

if TYPE_CHECKING:
    from lowland.common.data.augment import Views

Terms = dict[str, Tensor]


class PseudoLabels(NamedTuple):
    """For each unlabeled image, its guessed class, and its weight in the loss: 0 where it is rejected."""

    classes: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Goal:
    """What one part adds to a step's loss."""

    views: Sequence[Tensor]
    """This process's images. Hand on the batch's own tensors, so that parts can share a pass."""
    terms: Callable[..., Terms]
    """Scalars by name, from the logits [N, C] of `views` in all processes, the output of each of `layers`, and then
    each of `weights`. A rule may call it several times, so it changes nothing."""
    pseudo_labels: PseudoLabels | None = None
    """For the log, and for a refiner."""
    restarts_optimizer: bool = False
    """For a step at which the loss changes its scale."""
    layers: Sequence[str] = ()
    """Modules of the model, named as in `named_modules`."""
    weights: Sequence[str] = ()
    """Trainable weights, named as in `named_parameters`. The terms get them as a rule has perturbed them."""
    apart: "Goal | None" = None
    """More terms, on views that take a pass of their own, which leaves BatchNorm's statistics alone."""

    combine: Callable[[Tensor], Tensor] | None = None
    """For an objective that `combines_gradients`: the gradient [P] to follow, from each view's share [V, P] of the
    loss's gradient. The shares add up to the usual gradient. A rule gets the result wherever it asks for a gradient."""

    def __post_init__(self) -> None:
        if isinstance(self.views, Tensor) or isinstance(self.layers, str):
            raise InputError("A Goal takes lists, as in Goal([images], terms, layers=['layer3']).")


def distributions(labels: Tensor, context: Context) -> Tensor:
    """[L, C], from labels of either form."""
    if labels.ndim == 2:
        return labels
    return (labels[:, None] == torch.arange(context.counts.classes, device=labels.device)).to(context.network.dtype)


def classes_of(labels: Tensor) -> Tensor:
    """[L], from labels of either form."""
    return labels if labels.ndim == 1 else labels.argmax(1)


def supervised(logits: Tensor, batch: Batch, context: Context) -> Terms:
    """The cross-entropy of the first rows, which are those of the labeled images, with the method's shift."""
    own = logits[: len(batch.labels), : context.counts.classes]  # features may follow the logits
    return {"labeled": cross_entropy(shifted(own, context.shifts.labeled), batch.labels)}


class Loss(Part):
    """What objectives and auxiliary losses share."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        author = next(base for base in type(self).__mro__ if "goal" in vars(base))
        if self.needs_features and issubclass(author, Loss) and not author.needs_features:
            return (
                f"{type(self).__name__} declares needs_features, but inherits the goal of {author.__name__}, which "
                "would take the features for logits. Write a goal whose terms split each row at "
                "context.counts.classes, or read the features in an AuxiliaryLoss."
            )
        return super().objection(method, settings)

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        """Fixes the step's targets and returns its loss. Runs once a step, and may update `context.memory`.

        Args:
            batch: This process's images, and the labels of all processes. Labels are classes [L] or, under a
                refiner, a teacher or `label_smoothing`, distributions [L, C].
            clean: The model as it is, on the labeled images and then the weak views. It runs only when asked.
            context: This part's memory, module and scalars.

        Returns:
            The views to run, and the terms. Read nothing back from the device: no `.item()`, no indexing by a mask.
        """
        raise NotImplementedError


class Objective(Loss):
    """The main loss, which includes the supervised term. A method has one, and `erm` unless it names another."""

    kind = "objective"
    loss_per_image: ClassVar[bool] = False
    """Whether its loss is the mean of one for each labeled image."""
    combines_gradients: ClassVar[bool] = False
    """Whether its goal has `combine`. Under live BatchNorm, that takes a pass of the whole batch for each view."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if self.combines_gradients and settings.perturbation == "local":
            return f"method={settings.method} combines the whole batch's gradients. Set perturbation=shared."
        return super().objection(method, settings)

    def clean_views(self, batch: Batch, context: Context) -> list[Tensor]:
        """Returns the images of the clean pass, which local inconsistency covers."""
        return batch.labeled + batch.weak

    def companions(self, batch: Batch) -> list[Tensor]:
        """Returns further views that BatchNorm normalizes with `clean_views`. The loss then comes from that pass too.

        An objective that takes its targets from the clean pass names its other views here. Otherwise the targets, and
        local inconsistency, would come from batch statistics under which no label is learned.
        """
        return []

    def predictions(self, outputs: Tensor) -> Tensor:
        """Returns the logits [N, K] whose softmax local inconsistency compares, from the model's outputs."""
        return outputs

    def lr_factor_at(self, step: int) -> float:
        """Returns what the scheduled learning rate of this step is multiplied by."""
        return 1.0

    def augmentation(self, data: DataSettings, channels: int) -> "Views | None":
        """Returns what draws its views, or None for those of the recipe."""
        return None

    def projector(self, features: int) -> nn.Module:
        """Returns what takes the head's place in training, for an objective that uses no labels."""
        return nn.Identity()


class AuxiliaryLoss(Loss):
    """A loss beside the objective's, with no supervised term. A method has any number.

    It reads the rows of the objective's pass if that has its views. Otherwise it gets a pass of its own, which leaves
    BatchNorm's statistics alone.
    """

    kind = "auxiliary"


class LogitAdjustment(Part):
    """Shifts the logits inside the objective's loss, as long-tailed methods do. The shifts of several add up."""

    kind = "adjustment"

    def shifts(self, batch: Batch, clean: Pass, context: Context) -> Shifts:
        """Returns the step's shifts. Runs once a step, before the objective, and may update `context.memory`.

        Args:
            batch, clean, context: As for `Objective.goal`.

        Returns:
            Each [C] with no gradient, or None. Menon et al. (arXiv 2007.07314) take `Shifts(labeled=prior.log())`.
        """
        raise NotImplementedError


class Erm(Objective):
    """Cross-entropy on the labeled images alone."""

    static = True
    takes_shifts = True
    loss_per_image = True

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        return Goal(batch.labeled, lambda logits: supervised(logits, batch, context))
