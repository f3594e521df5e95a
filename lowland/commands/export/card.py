"""The model card of an export: its classes, its data, its accuracy and its limits."""

import shlex
from pathlib import Path

import numpy as np

from lowland.commands.inference.classifier import Classifier
from lowland.run.folder.result import in_words
from lowland.run.folder.stored_table import read_stored_table
from lowland.run.recipes import stored_recipe
from lowland.utils.formatting import for_markdown

LIMITS = """\
- The figures hold for images like those that were scored, with the same shares of the classes. Another
  camera, site or season can lower them by any amount.
- The model names one of its classes for every image, also for one that shows none of them or a new kind of one.
- Unlike `lowland predict`, it cannot tell when an image looks unlike those that it was scored on.
- Pretrained weights are part of this model, and their license applies to it."""


def card_of(
    model: Classifier, out: Path, check: str, thresholds: dict[str, dict[str, float]], script: Path | None
) -> str:
    """Returns Markdown. It names no folder and no image, since it travels with the model."""
    settings, result, split = stored_recipe(model.run).settings, model.run.read_result(), model.run.read_split() or {}
    channels, height, width = model.backbone.preprocessing.shape
    names = (name.rpartition("/")[2] for name in (settings.model.name, settings.model.second) if name)
    lines = [
        f"# {for_markdown(out.name)}",
        "",
        f"An image classifier, made with Lowland from {for_markdown(' and '.join(names))}.",
    ]
    lines.append(f"It sees images in {'color' if channels == 3 else 'gray'}, at {height} by {width} pixels.")
    if script:
        lines += [
            "",
            "```sh",
            "pip install onnxruntime numpy pillow",
            shlex.join(["python", script.name, "photo.jpg"]),
            "```",
        ]

    labels, held = len(split["labeled"]), len(split["val"]) + len(split["test"])
    by = "were labeled by a teacher model" if settings.data.teacher else "had a label"
    lines += [
        "",
        "## Data",
        "",
        f"It learned from {len(split['unlabeled']):,} images, of which {labels:,} {by}."
        + (f" Another {held:,} were held out." if held else ""),
    ]
    if domains := split.get("domains"):
        lines.append(f"The domains are {for_markdown(', '.join(domains))}.")

    scores = [in_words(result.cross_validation)] if result.cross_validation else []
    if result.test_accuracy is not None:
        scores.append(f"accuracy on {result.tested_on or 'the test images'} {result.test_accuracy:.1%}")
    if result.val_accuracy is not None:
        scores.append(f"accuracy on the validation images, which selected the model, {result.val_accuracy:.1%}")
    lines += [
        "",
        "## Accuracy",
        "",
        f"Of the run: {'; '.join(scores)}." if scores else "Unknown, since no labeled image was held out.",
        check,
    ]

    counts = _label_counts(model, split["labeled"])
    lines += (
        [
            "",
            "## Classes",
            "",
            "A label is as often right as a column says if its probability reaches the value there.",
            "",
        ]
        if thresholds
        else ["", "## Classes", ""]
    )
    rows = [
        ["Class", "Labels", "Recall", *(f"{float(accuracy):.0%}" for accuracy in thresholds)],
        ["---"] * (3 + len(thresholds)),
    ]
    for name in model.classes:
        recall = f"{result.recalls[name]:.0%}" if name in result.recalls else "unknown"
        least = (f"{own[name]:.3f}" if name in own else "never" for own in thresholds.values())
        rows.append([for_markdown(name), counts.get(name, ""), recall, *least])
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows), "", "## Limits", "", LIMITS, ""])


def _label_counts(model: Classifier, labeled: list[int]) -> dict[str, str]:
    if not model.run.table.exists():
        return {}
    table = read_stored_table(model.run.table)
    counts = np.bincount(table.labels[labeled], minlength=len(table.classes))
    return {name: f"{count:,}" for name, count in zip(table.classes, counts, strict=True)}
