"""`lowland predict`: rows of CSV for files and folders of images, written as they are made."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lowland.common.data.sources.account import Account
from lowland.common.data.sources.listing import walk
from lowland.common.data.sources.masks import leave_out_masks
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils import hardware
from lowland.common.utils.console import note, progress, warn
from lowland.common.utils.errors import InputError, some
from lowland.formatting import csv_row, for_csv
from lowland.inference.classifier import load_on
from lowland.inference.files import Classified, classified
from lowland.inference.summary import Summary
from lowland.recipes import stored_recipe


class _Row(NamedTuple):
    path: str
    label: int
    confidence: float
    best: float
    """The confidence of that image's likeliest class."""


def predict(run: Path, places: list[Path], top: int, accuracy: float | None, device: str, trust_code: bool) -> None:
    """Prints each image's rows, with no label where `accuracy` forbids one. It ends with a summary."""
    folder = RunFolder(run.expanduser())
    model = load_on(hardware.best_device(device), folder, trust_code)
    least = least_confidence(run, accuracy) if accuracy else 0.0
    paths, faults = [path for place in places for path in _images_in(place)], dict[str, str]()
    summary, waiting = Summary(model.classes, folder.read_held_out(), folder.read_appearance()), list[_Row]()

    def print_waiting() -> None:
        for row in waiting:
            label = for_csv(model.classes[row.label]) if row.best >= least else ""
            print(csv_row([_path_as_text(row.path), label, f"{row.confidence:.6f}"]))
        waiting.clear()
        sys.stdout.flush()

    print(csv_row(["path", "label", "confidence"]))
    with progress("predicting", len(paths), "images") as bar:
        for chunk in classified(model, paths):
            summary.add(chunk)
            waiting += _rows_of(chunk, top)
            if not accuracy:  # whether a promise holds is known only once all images are seen
                print_waiting()
            faults |= chunk.faults
            bar.advance(len(chunk.paths) + len(chunk.faults))
    if accuracy and summary.differs() and summary.held_out and summary.held_out.new_domains is None:
        least = math.inf
        warn(
            f"Keeping no label, since an accuracy of {accuracy} cannot be promised for images that look like these. "
            "Label some random ones of them, and train with those in data.val."
        )
    print_waiting()
    if summary.predicted:
        note("\n".join(summary.lines(least)))
    if faults:
        first, *others = sorted(faults)
        more = f" There is no row for {some(others, 20)} either." if others else ""
        raise InputError(f"{faults[first]}{more} All other images have their rows.")


def least_confidence(run: Path, accuracy: float) -> float:
    """Returns the confidence above which labels should be this accurate, by the run's held-out predictions."""
    folder = RunFolder(run.expanduser())
    if not (held_out := folder.read_held_out()):
        raise InputError(
            f"--accuracy needs held-out predictions, and {run} has none. Train with data.val or data.test, or by a "
            "frozen recipe such as ssl/dinov2 with at least two labels in each class."
        )
    has_domains = stored_recipe(folder).settings.task == "domaingen" and len((folder.read_split() or {})["domains"]) > 1
    if has_domains and held_out.new_domains is None:
        raise InputError(
            f"{run} is for new domains, but held none out, so it cannot tell how right it is in one. Train with "
            "data.test_domain, or by domaingen/dinov2. For the training domains alone, use an ssl recipe."
        )
    if held_out.suggested:
        raise InputError(
            f"The labeled images of {run} were picked by `suggest`, so they cannot tell how right it is on others. "
            "Label some random images too, and train with them in data.test."
        )
    images = f"{len(held_out.rows):,} held-out images"
    if (least := held_out.least_confidence(accuracy)) is None:
        warn(f"The run's {images} support an accuracy of {accuracy} at no confidence. Lower it, or label more images.")
        return math.inf
    kept = (held_out.confidence >= least).mean()
    note(f"Abstaining below a confidence of {least:.3f}, which keeps {kept:.0%} of {images}.")
    return least


def _rows_of(chunk: Classified, top: int) -> Iterator[_Row]:
    best = chunk.logits.softmax(1).topk(min(top, chunk.logits.shape[1]))
    for path, confidences, labels in zip(chunk.paths, best.values.tolist(), best.indices.tolist(), strict=True):
        for label, confidence in zip(labels, confidences, strict=True):
            yield _Row(path, label, confidence, confidences[0])


def _images_in(place: Path) -> list[str]:
    if place.is_file():
        return [str(place)]
    if not place.is_dir():
        raise InputError(f"There is no file or folder {place}.")
    leave_out_masks(place, account := Account())
    if paths := [str(folder / name) for folder, names in walk(place, account) for name in names]:
        return paths
    raise InputError(f"There are no images in {place}.")


def _path_as_text(path: str) -> str:
    """`./` keeps a spreadsheet from running the name, and unlike an apostrophe it keeps the path usable."""
    return path if for_csv(path) == path else f".{os.sep}{path}"
