"""How TensorBoard draws the log: a curve for each class, and the charts of the Custom Scalars tab."""

import re
from collections.abc import Sequence

import numpy as np

MOST_CURVES = 20
PERCENTILES = {"lowest": 0, "10th percentile": 10, "median": 50, "90th percentile": 90, "highest": 100}
CHARTS = {
    "Evaluation": {
        "Accuracy": "(raw_)?accuracy/.*",
        "Validation and test loss": "held_out_loss/.*",
        "Test accuracy by class": "by_class/class_accuracy/test/.*",
        "Test predictions by class": "by_class/predictions/test/.*",
        "Validation accuracy by class": "by_class/class_accuracy/val/.*",
        "Validation predictions by class": "by_class/predictions/val/.*",
    },
    "Pseudo-labels": {
        "Accepted, right, and the largest class": "pseudo_labels/(accepted|accuracy|largest_class)",
        "Confidence and threshold": "pseudo_labels/(confidence|threshold)",
        "All guesses by class": "by_class/pseudo_labels/guesses/.*",
        "Accepted guesses by class": "by_class/pseudo_labels/classes/.*",
    },
    "Optimization": {
        "Loss by term": "loss/.*",
        "Gradient norm by term": "(gradient_norm/.*|optimizer/gradient_norm)",
        "Weight norm": "optimizer/weight_norm",
        "Learning rate": "optimizer/learning_rate",
    },
}
"""By group and title, a pattern for the tags that each chart draws."""


def layout() -> dict[str, dict[str, tuple[str, list[str]]]]:
    """Returns the charts as `add_custom_scalars` takes them."""
    return {
        group: {title: ("Multiline", [f"^{tags}$"]) for title, tags in charts.items()}
        for group, charts in CHARTS.items()
    }


def curves(name: str, values: Sequence[float | None], classes: Sequence[str]) -> dict[str, float]:
    """Returns a scalar for each class that has a value or, where there are too many to draw, their percentiles."""
    known = {index: value for index, value in enumerate(values) if value is not None}
    if len(classes) <= MOST_CURVES:
        return {f"by_class/{name}/{_tag(classes[index], index)}": value for index, value in known.items()}
    found = np.percentile(list(known.values()), list(PERCENTILES.values()))
    return {f"by_class/{name}/{label}": value for label, value in zip(PERCENTILES, found.tolist(), strict=True)}


def _tag(name: str, index: int) -> str:
    """Returns a short, plain name. One that had to change gets the class's number, so that no two are alike."""
    plain = re.sub(r"[^\w .-]", "_", name)[:40]
    return name if plain == name else f"{plain} ({index})"
