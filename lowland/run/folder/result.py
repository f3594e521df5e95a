"""What a finished run has to say: its result and its log."""

import json
import platform
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from lowland.run.folder import migrate
from lowland.utils.messages import duration, warn
from lowland.utils.meter import Metrics

METRICS = "metrics.jsonl"
MOST_RECALLS = 12


class CrossValidation(TypedDict):
    accuracy: float
    """On the labeled training images, each by a model that was trained without its fold."""
    interval: list[float]
    """At 95%."""
    labels_alone: float
    """The accuracy of a logistic regression on the labeled images, in the same folds."""
    images: int
    folds: int
    by_domain: NotRequired[bool]
    """Whether each fold is whole domains, so that the figures are about a new one."""
    tested_on: NotRequired[str]
    """What the images are, where they are not simply like those to come."""
    balanced_accuracy: NotRequired[float]
    class_accuracy: NotRequired[dict[str, float]]
    largest_class: NotRequired[float]
    """The accuracy of always naming the commonest class of those images."""


class ChosenHead(TypedDict):
    """What `fit_head=auto` chose."""

    shares: dict[str, float]
    """What each head counts in the blend, by what it learns from."""
    unlabeled: int
    """How many unlabeled images it saw."""
    other: int
    """How many of them it took to be of no class."""
    labeled_other: NotRequired[int]


class Agreement(TypedDict):
    """How often a student names its teacher's class, on images that it did not train on."""

    share: float
    images: int


@dataclass(frozen=True)
class Result:
    """What `result.json` holds. There, `test_accuracy` is named `accuracy`."""

    method: str
    test_accuracy: float | None
    """Of the selected model on the test images, as a fraction. None where there are no test images."""
    balanced_accuracy: float | None
    """The mean of `class_accuracy`."""
    class_accuracy: dict[str, float]
    val_accuracy: float | None
    selection: str
    """The rule that selected the model."""
    step: int
    """The step that it selected."""
    seconds: float
    seconds_per_step: float
    """The median, without warm-up and evaluation."""
    versions: dict[str, str]
    hardware: str
    processes: int
    cross_validation: CrossValidation | None = None
    """Of a frozen model."""
    adapted_to: list[str] = field(default_factory=list)
    """The held-out domains whose images it trained on, without their labels."""
    tested_on: str = ""
    """What the test images are, if they are no test set for the task: a fold, or of the training domains."""
    largest_class: float | None = None
    """The accuracy of always naming the commonest class of the test images."""
    head: ChosenHead | None = None
    agreement: Agreement | None = None
    flops: int | None = None
    """The arithmetic of all training steps, at 2 for each multiply-add. None where none was counted."""
    collapsed: bool = False
    """Whether the pseudo-labels were collapsed onto one class when training ended."""
    path: Path = field(default=Path(), compare=False)
    """The run's folder, which is not stored."""

    @property
    def accuracy(self) -> float | None:
        """The test accuracy, or else the cross-validated one, or else that on the validation images."""
        folds = self.cross_validation["accuracy"] if self.cross_validation else None
        return next((each for each in (self.test_accuracy, folds, self.val_accuracy) if each is not None), None)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The logged numbers: a dict for each logged step."""
        return [migrate.unstamped(line, self.path) for line in read_metrics(self.path / METRICS)]

    def scores(self) -> dict[str, float]:
        """Returns the figures that the log lacks, by their names in TensorBoard."""
        folds: dict[str, Any] = dict(self.cross_validation or {})
        named = {"balanced_accuracy/test": self.balanced_accuracy, "largest_class/test": self.largest_class}
        for key in ("accuracy", "balanced_accuracy", "largest_class", "labels_alone"):
            named[f"{key}/cross-validated"] = folds.get(key)
        return {name: score for name, score in named.items() if score is not None}

    def __str__(self) -> str:
        lines = [self._headline(), *self._recalls(), *self._of_a_student(), *([] if self.step else self._explanation())]
        if self.accuracy is None:
            lines.append(
                "The accuracy is unknown, since no labeled image was held out. To learn it, sort some new images "
                f"into class folders, and run: lowland evaluate {shlex.quote(str(self.path))} data.test=FOLDER"
            )
        if self.collapsed:
            lines.append("The run ended with its pseudo-labels collapsed onto one class. TensorBoard shows when.")
        return "\n".join(lines)

    @property
    def recalls(self) -> dict[str, float]:
        """The share of each class's test images, or else of its cross-validated ones, that the model finds."""
        return self.class_accuracy or (self.cross_validation.get("class_accuracy", {}) if self.cross_validation else {})

    def _recalls(self) -> Iterator[str]:
        if lowest := sorted(self.recalls.items(), key=lambda pair: pair[1])[:MOST_RECALLS]:
            which = "each class" if len(lowest) == len(self.recalls) else f"the {len(lowest)} hardest classes"
            yield f"Recall of {which}: {', '.join(f'{name} {share:.0%}' for name, share in lowest)}."

    def _of_a_student(self) -> Iterator[str]:
        if agreement := self.agreement:
            yield (
                f"The student names its teacher's class for {agreement['share']:.1%} of {agreement['images']:,} "
                "images that it did not train on."
            )

    def _explanation(self) -> Iterator[str]:
        folds, head = self.cross_validation, self.head
        if self.seconds_per_step:
            yield f"No step of {self.method} did better on the validation images, so the run keeps this head."
        if self.largest_class is not None:
            yield f"Always naming the largest class would be right for {self.largest_class:.1%} of the test images."
        elif folds and "largest_class" in folds:
            yield (
                f"With every class counting equally, the accuracy is {folds['balanced_accuracy']:.1%}. Always naming "
                f"the largest class would be right for {folds['largest_class']:.1%} of the scored images."
            )
        if head:
            shares = sorted(head["shares"].items(), key=lambda pair: -pair[1])
            parts = ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.01)
            yield f"What the head rests on, by weight: {parts}."
        if head and head["other"]:
            advice = " To test that, label some junk `other`."
            yield (
                f"{head['other']:,} of the {head['unlabeled']:,} unlabeled images seem to be of no class, and the "
                f"model predicts `other` for similar images.{'' if head.get('labeled_other') else advice}"
            )

    def _headline(self) -> str:
        scores = {"test": self.test_accuracy, "balanced": self.balanced_accuracy, "validation": self.val_accuracy}
        words = [f"{role} accuracy {score:.2%}" for role, score in scores.items() if score is not None]
        if self.tested_on and words:
            words = [f"{', '.join(words).replace('test accuracy', 'accuracy')} on {self.tested_on}"]
        if folds := self.cross_validation:
            words.append(in_words(folds))
        if self.adapted_to:
            words.append(f"after adapting to {' and '.join(self.adapted_to)},")
        said = ", ".join(words) or "not scored"
        if not self.step:
            return f"The fitted head: {said.rstrip(',')}, in {duration(self.seconds)}"
        return f"{self.method}: {said} at step {self.step:,} (selection: {self.selection}), in {duration(self.seconds)}"


def in_words(folds: CrossValidation) -> str:
    where = f" on {place}" if (place := folds.get("tested_on")) else ""
    return (
        f"cross-validated accuracy{where} {folds['accuracy']:.1%} (95% interval {folds['interval'][0]:.1%} to "
        f"{folds['interval'][1]:.1%}; labels alone {folds['labels_alone']:.1%})"
    )


def as_fields(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Gives scores, or all of `result.json`, the names that `Result` has for them."""
    return {"test_accuracy" if key == "accuracy" else key: value for key, value in stored.items()}


def installed_versions() -> dict[str, str]:
    packages = ("lowland", "torch", "timm", "albumentations", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def read_metrics(path: Path) -> list[Metrics]:
    """The whole lines of a log, which may still be growing."""
    whole, damaged = [], 0
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        try:
            whole.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            damaged += 1
    if damaged:
        warn(f"Leaving out the damaged lines of {path}: {damaged:,}.")
    return whole
