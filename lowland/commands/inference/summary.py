"""What a run can say of images with no label: below which confidence it abstains, and how right it is."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lowland.data.images import Mask, Rows
from lowland.data.table import other_in
from lowland.heads.appearance import Appearance, class_sums
from lowland.heads.calibration import Floats, HeldOut, fewest_for_recall, recall_threshold
from lowland.heads.validation import FEWEST_AT_RANDOM, accuracy_interval
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import stored_recipe
from lowland.utils.messages import InputError, counted, note, some, suggest, warn

EXPORTED_ACCURACIES = 0.8, 0.9, 0.95, 0.98, 0.99
FEWEST_TO_JUDGE = 20
MOST_LISTED = 12
MOST_UNVOUCHED = 0.1  # the share of a batch that may be of classes which no held-out image was taken for


def thresholds_for(run: RunFolder, classes: list[str], accuracy: float) -> Floats:
    """Returns for each class the confidence above which its labels are so accurate, and says what that keeps."""
    if not 0 < accuracy < 1:
        raise InputError(f"The accuracy must lie between 0 and 1, as 0.95 does, but is {accuracy}.")
    held_out = _fair_held_out(run, "--accuracy")
    images, thresholds = f"{len(held_out.rows):,} held-out images", held_out.thresholds(accuracy, len(classes))
    if lacking := [f"'{name}'" for name, least in zip(classes, thresholds, strict=True) if math.isinf(least)]:
        supported = [f"'{name}'" for name, least in zip(classes, thresholds, strict=True) if math.isfinite(least)]
        few = f"only {some(supported)}" if supported else "no class"
        which = few if len(supported) < len(lacking) else f"each class but {some(lacking)}"
        by_accuracy = exported_thresholds(run, len(classes))
        wider = [each for each, found in by_accuracy.items() if np.isfinite(found).sum() > len(supported)]
        lower = f" An accuracy of {max(wider)} keeps more classes." if wider else ""
        warn(
            f"The {images} of {run.path} support an accuracy of {accuracy} for {which}.{lower} Label more images, "
            "and correct any wrong labels, which `lowland evaluate RUN --html PAGE` lists."
        )
    if kept := (held_out.confidence >= thresholds[held_out.predicted]).mean():
        note(f"Abstaining below each class's own confidence, which keeps {kept:.0%} of {images}.")
    return thresholds


def exported_thresholds(run: RunFolder, classes: int) -> dict[float, Floats]:
    """Returns the thresholds for each usual accuracy that the run can promise for some class."""
    try:
        held_out = _fair_held_out(run, "")
    except InputError:
        return {}
    found = {accuracy: held_out.thresholds(accuracy, classes) for accuracy in EXPORTED_ACCURACIES}
    return {accuracy: each for accuracy, each in found.items() if np.isfinite(each).any()}


class Recall(NamedTuple):
    """An image gets this class if its probability reaches the threshold."""

    label: int
    threshold: float

    @classmethod
    def of(cls, run: RunFolder, classes: list[str], name: str, share: float) -> Self:
        """Finds the threshold by the run's held-out images, and says what it costs."""
        if name not in classes:
            raise InputError(f"{run.path} has no class '{name}'. {suggest(name, classes)}")
        held_out, logits, label = _fair_held_out(run, "--recall"), run.read_held_out_logits(), classes.index(name)
        if logits is None:
            raise InputError(f"{run.path} has no {run.held_out_logits.name}, which --recall needs. Train it again.")
        scores, is_own = logits.softmax(1)[:, label].numpy(), held_out.labels == label
        domains = held_out.domains
        by_domain = [scores[is_own & (domains == each)] for each in np.unique(domains[is_own])] or [scores[:0]]
        if (fewest := min(map(len, by_domain))) < fewest_for_recall(share):
            where = " in each domain" * (len(by_domain) > 1)
            raise InputError(
                f"A recall of {share} takes {fewest_for_recall(share):,} held-out images of '{name}'{where}, and "
                f"{run.path} has {fewest:,}. Lower the recall, or label more of them."
            )
        threshold = min(recall_threshold(each, share) for each in by_domain)
        found = (scores >= threshold) | (held_out.predicted == label)
        note(
            f"Naming '{name}' from a probability of {threshold:.3g} on. Of the held-out images, that finds "
            f"{found[is_own].sum():,} of {is_own.sum():,}, with false alarms on {found[~is_own].sum():,} of the other "
            f"{(~is_own).sum():,}."
        )
        return cls(label, threshold)

    def ranks(self, probabilities: Tensor) -> Tensor:
        """Returns values by which to order each image's classes, with this class first where it is found."""
        ranks = probabilities.clone()
        ranks[probabilities[:, self.label] >= self.threshold, self.label] = 2
        return ranks


def _fair_held_out(run: RunFolder, flag: str) -> HeldOut:
    """Returns the run's held-out predictions. It refuses any that are no fair sample of the images to come."""
    if not (held_out := run.read_held_out()):
        raise InputError(
            f"{flag} needs held-out predictions, and {run.path} has none. Train with labeled images in data.val or "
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
        self.predicted, self.confidence, self._distances = list[int](), list[float](), list[float]()
        self._sums = torch.zeros_like(appearance.sums[0]) if appearance else torch.zeros(0)

    def add(self, logits: Tensor, features: Tensor) -> None:
        confidence, predicted = logits.cpu().softmax(1).max(1)
        self.predicted += predicted.tolist()
        self.confidence += confidence.tolist()
        if self.appearance and len(predicted):
            self._sums += class_sums(features.cpu(), predicted, len(self.classes))[0]
            self._distances += self.appearance.distances_of(features.cpu(), predicted).tolist()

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

    def vouched_for(self, thresholds: Floats, accuracy: float) -> Mask:
        """Returns a mask of the images that are sure enough for an `accuracy`, and like the held-out images."""
        predicted, distances = np.array(self.predicted, int), np.array(self._distances)
        kept = self._confidence_in_this_batch(thresholds) >= thresholds[predicted]
        if self.breaks_promises():
            warn(
                f"Keeping no label, since an accuracy of {accuracy} cannot be promised for images that look like "
                "these. Label some random ones of them, and train with those in data.val."
            )
            return np.zeros_like(kept)
        if len(predicted) == 1:
            warn(f"One image cannot show a new camera, and the accuracy of {accuracy} holds only for the old ones.")
        if not self.appearance or self._is_for_new_domains:
            return kept
        mixed = np.intersect1d(self.appearance.mixed_classes(*self._class_sums()), predicted[kept])
        if len(mixed):
            warn(
                f"Keeping no label of {some([self.classes[label] for label in mixed])}, since many of the images taken "
                "for that look unlike the labeled ones. They may be of a new kind. Label some, and train again."
            )
        return kept & ~np.isin(predicted, mixed) & ~self.appearance.are_far(distances, predicted)

    def _confidence_in_this_batch(self, thresholds: Floats) -> Floats:
        """Lowers the odds of a class that is clearly rarer here than among the held-out images, by Bayes' rule.

        The other classes' false alarms then make up more of its labels. Only sure images count for the shares.
        """
        predicted, confidence = np.array(self.predicted, int), np.array(self.confidence)
        if not self.held_out:
            return confidence
        least = thresholds.min()
        new, old = (
            np.bincount(labels[sure >= least], minlength=len(self.classes))
            for labels, sure in ((predicted, confidence), (self.held_out.predicted, self.held_out.confidence))
        )
        new_at_most = (new + 2 * np.sqrt(new) + 1) / (new.sum() - new + 1)
        old_at_least = (old - 2 * np.sqrt(old)).clip(min=1e-9) / (old.sum() - old + 1)
        factor = (new_at_most / old_at_least).clip(max=1)[predicted]
        return np.where(factor < 1, factor * confidence / (factor * confidence + 1 - confidence), confidence)

    def breaks_promises(self) -> bool:
        """Whether the images are so unlike the held-out ones that those vouch for none of them."""
        if not (self.differs() and self.appearance):
            return False
        if not self.held_out or self.held_out.new_domains is None:
            return True
        # The run is meant for new domains, but vouches only for those that are like the ones it was scored on.
        harder = self._is_less_sure_than_in_each(self.held_out.new_domains, self.held_out.confidence)
        return harder or self.appearance.is_out_of_reach(*self._class_sums())

    @property
    def _is_for_new_domains(self) -> bool:
        return bool(self.held_out and self.held_out.new_domains is not None)

    def _is_less_sure_than_in_each(self, domains: Rows, confidence: Floats) -> bool:
        """Whether the mean confidence is two standard errors under that of each held-out domain."""
        own = np.array(self.confidence)
        lowest = min(confidence[domains == each].mean() for each in np.unique(domains))
        return bool(own.mean() + 2 * own.std() / math.sqrt(len(own)) < lowest)

    def estimate(self) -> tuple[float, float] | None:
        """Returns a range for the accuracy on the images of the classes, where the held-out images can tell it.

        The range starts as the 95% interval of the held-out images, with their predicted classes in the shares of this
        batch. It is lowered by as much as the mean confidence has fallen, and widened for a small batch.
        """
        held_out, predicted = self.held_out, np.array(self.predicted, int)[self.of_classes]
        if not (held_out and self.appearance) or held_out.suggested or len(predicted) < FEWEST_TO_JUDGE:
            return None
        counts = np.bincount(held_out.predicted, minlength=len(self.classes))
        if self.differs() or (counts[predicted] == 0).mean() > MOST_UNVOUCHED or self._has_many_far():
            return None
        weights = np.bincount(predicted, minlength=len(self.classes))[held_out.predicted] / counts[held_out.predicted]
        units = np.arange(len(weights)) if held_out.new_domains is None else held_out.new_domains
        low, high = accuracy_interval(held_out.right, units, weights)
        middle, usual = (np.average(each, weights=weights) for each in (held_out.right, held_out.confidence))
        fall = max(0, usual - np.array(self.confidence)[self.of_classes].mean())
        by_chance = 2 * np.sqrt(low * (1 - low) / len(predicted))
        return max(0, middle - fall - np.hypot(middle - low, by_chance)), min(1, high - fall + by_chance)

    def _has_many_far(self) -> bool:
        """Whether many more images lie far from their class than of the held-out ones, as those of a new kind do."""
        if not self.appearance or self._is_for_new_domains:
            return False
        distances, predicted = (np.array(each)[self.of_classes] for each in (self._distances, self.predicted))
        return self.appearance.has_many_far(distances, predicted)

    def lines(self, labels: list[int]) -> list[str]:
        """Returns the summary as lines of text, given the `labels` that were kept."""
        kept = np.array(labels, int)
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
        if self._has_many_far():
            return f"Many of these images look unlike {scored}, and may be of a new kind. The accuracy is unknown."
        alike = f"These images look like {scored}."
        if not (estimate := self.estimate()):
            return f"{alike} The accuracy is unknown, since no random labeled images of their classes were scored."
        apart = "" if self.of_classes.all() else ", not counting images of no class"
        return f"{alike} Of the model's guesses, {estimate[0]:.0%} to {estimate[1]:.0%} should be right{apart}."
