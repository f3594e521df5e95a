"""What a run can say of images with no label: below which confidence it abstains, and how right it is."""

import math

import numpy as np
import torch
from torch import Tensor

from lowland.data.images import Rows
from lowland.data.table import other_in
from lowland.heads.calibration import Appearance, Floats, HeldOut, class_sums
from lowland.heads.validation import FEWEST_AT_RANDOM, accuracy_interval
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import stored_recipe
from lowland.utils.messages import InputError, counted, note, warn

EXPORTED_ACCURACIES = 0.8, 0.9, 0.95, 0.98, 0.99
FEWEST_TO_JUDGE = 20
MOST_LISTED = 12


def least_confidence(run: RunFolder, accuracy: float) -> float:
    """Returns the confidence above which labels should be this accurate, by the run's held-out predictions."""
    if not 0 < accuracy < 1:
        raise InputError(f"The accuracy must lie between 0 and 1, as 0.95 does, but is {accuracy}.")
    held_out = _fair_held_out(run)
    images = f"{len(held_out.rows):,} held-out images"
    if (least := held_out.least_confidence(accuracy)) is None:
        warn(
            f"The {images} of {run.path} support an accuracy of {accuracy} at no confidence. "
            "Lower the accuracy, or label more images."
        )
        return math.inf
    kept = (held_out.confidence >= least).mean()
    note(f"Abstaining below a confidence of {least:.3f}, which keeps {kept:.0%} of {images}.")
    return least


def thresholds(run: RunFolder) -> dict[str, float]:
    """Returns the least confidence for each usual accuracy that the run can promise."""
    try:
        held_out = _fair_held_out(run)
    except InputError:
        return {}
    found = {str(accuracy): held_out.least_confidence(accuracy) for accuracy in EXPORTED_ACCURACIES}
    return {accuracy: least for accuracy, least in found.items() if least is not None}


def _fair_held_out(run: RunFolder) -> HeldOut:
    """Returns the run's held-out predictions. It refuses any that are no fair sample of the images to come."""
    if not (held_out := run.read_held_out()):
        raise InputError(
            f"--accuracy needs held-out predictions, and {run.path} has none. Train with labeled images in data.val or "
            "data.test. For a frozen recipe, two labels in each class are enough."
        )
    has_domains = stored_recipe(run).settings.has_domains and len((run.read_split() or {})["domains"]) > 1
    if has_domains and held_out.new_domains is None:
        raise InputError(
            f"{run.path} is for new domains, but held none out, so it cannot tell how right it is in one. Train with "
            "data.test_domain, or by domaingen/dinov2. For the training domains alone, use an ssl recipe."
        )
    if held_out.suggested:
        raise InputError(
            f"Labeled images of {run.path} were picked by a model, so they cannot tell how right it is on others. Go "
            f"on in `lowland label` until {FEWEST_AT_RANDOM} images that it picked at random have a label, or name "
            "random labeled images in data.val. Then train again."
        )
    return held_out


class Summary:
    """Gathers the predictions, a chunk at a time."""

    def __init__(self, classes: list[str], held_out: HeldOut | None, appearance: Appearance | None) -> None:
        self.classes, self.held_out, self.appearance = classes, held_out, appearance
        self.predicted, self.confidence = list[int](), list[float]()
        self._sums = torch.zeros_like(appearance.sums[0]) if appearance else torch.zeros(0)

    def add(self, logits: Tensor, features: Tensor) -> None:
        confidence, predicted = logits.cpu().softmax(1).max(1)
        self.predicted += predicted.tolist()
        self.confidence += confidence.tolist()
        if self.appearance and len(predicted):
            self._sums += class_sums(features.cpu(), predicted, len(self.classes))[0]

    @property
    def of_classes(self) -> np.ndarray:
        """A mask of the images that the model does not take for `other`. An image of `other` may look like anything."""
        return np.array(self.predicted) != other_in(self.classes)

    def differs(self) -> bool:
        """Whether the images clearly look unlike those by which the run was scored."""
        return bool(self.appearance and self.of_classes.any() and self.appearance.differs(*self._class_sums()))

    def _class_sums(self) -> tuple[Tensor, Tensor]:
        """Returns what `class_sums` gives for the images that are not `other`."""
        counts = torch.from_numpy(np.bincount(np.array(self.predicted)[self.of_classes], minlength=len(self.classes)))
        return self._sums * (counts > 0)[:, None], counts.double()

    def still_least(self, least: float, accuracy: float) -> float:
        """Returns the `least` confidence for an `accuracy`, or infinity if the run cannot vouch for these images."""
        breaks = self.differs()
        if breaks and self.appearance and self.held_out and self.held_out.new_domains is not None:
            # The run is meant for new domains, but vouches only for those that are like the ones it was scored on.
            harder = self._is_less_sure_than_in_each(self.held_out.new_domains, self.held_out.confidence)
            breaks = harder or self.appearance.is_out_of_reach(*self._class_sums())
        if breaks:
            warn(
                f"Keeping no label, since an accuracy of {accuracy} cannot be promised for images that look like "
                "these. Label some random ones of them, and train with those in data.val."
            )
        elif len(self.predicted) == 1:
            warn(f"One image cannot show a new camera, and the accuracy of {accuracy} holds only for the old ones.")
        return math.inf if breaks else least

    def _is_less_sure_than_in_each(self, domains: Rows, confidence: Floats) -> bool:
        """Whether the mean confidence is two standard errors under that of each held-out domain."""
        own = np.array(self.confidence)
        lowest = min(confidence[domains == each].mean() for each in np.unique(domains))
        return bool(own.mean() + 2 * own.std() / math.sqrt(len(own)) < lowest)

    def estimate(self) -> tuple[float, float] | None:
        """Returns a range for the accuracy on the images of the classes, where the held-out images can tell it.

        The range starts as the held-out images' 95% interval. It is lowered by as much as the mean confidence has
        fallen, and widened for a small batch.
        """
        held_out, count = self.held_out, self.of_classes.sum()
        if not (held_out and self.appearance) or held_out.suggested or count < FEWEST_TO_JUDGE or self.differs():
            return None
        if not (own := held_out.of_classes).any():
            return None
        units = np.arange(len(own)) if held_out.new_domains is None else held_out.new_domains
        low, high = accuracy_interval(held_out.right[own], units[own])
        fall = max(0, held_out.confidence[own].mean() - np.array(self.confidence)[self.of_classes].mean())
        middle = held_out.right[own].mean()
        by_chance = 2 * np.sqrt(low * (1 - low) / count)
        return max(0, middle - fall - np.hypot(middle - low, by_chance)), min(1, high - fall + by_chance)

    def lines(self, least: float) -> list[str]:
        """Returns the summary as lines of text. `least` is the confidence below which an image got no label."""
        kept = np.array(self.predicted, int)[np.array(self.confidence) >= least]
        counts = np.bincount(kept, minlength=len(self.classes))
        largest = [label for label in np.argsort(-counts, kind="stable") if counts[label]]
        parts = [f"{counts[label]:,} {self.classes[label]}" for label in largest[:MOST_LISTED]]
        if rest := largest[MOST_LISTED:]:
            parts.append(f"{counts[rest].sum():,} of {len(rest):,} more classes")
        if unsure := len(self.predicted) - len(kept):
            parts.append(f"{unsure:,} with no label")
        return [f"{counted(len(self.predicted), 'image')}: {', '.join(parts)}.", self._verdict()]

    def _verdict(self) -> str:
        scored = "the run's held-out images" if self.held_out else "the training images"
        if not self.appearance:
            return "The run holds no record of what its images look like, so the accuracy on these is unknown."
        if self.differs():
            return (
                f"These images look unlike {scored}, so the accuracy on them is unknown. "
                "To learn it, label some and run `lowland evaluate RUN data.test=FOLDER`."
            )
        if self.of_classes.sum() < FEWEST_TO_JUDGE:
            return f"It takes {FEWEST_TO_JUDGE} images, not counting `other`, to tell whether they look like {scored}."
        alike = f"These images look like {scored}."
        if not (estimate := self.estimate()):
            return f"{alike} The accuracy is unknown, since the run had no random labeled images to score."
        apart = "" if self.of_classes.all() else ", not counting images of no class"
        return f"{alike} Of the model's guesses, {estimate[0]:.0%} to {estimate[1]:.0%} should be right{apart}."
