"""`lowland predict`: rows of CSV for files and folders of images, written as they are made."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lowland.common.data.sources.masks import images_in
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils import hardware
from lowland.common.utils.console import note, progress
from lowland.common.utils.errors import InputError, some
from lowland.common.utils.paths import expanded
from lowland.formatting import csv_row, for_csv, path_for_csv
from lowland.inference.abstaining import least_confidence
from lowland.inference.classifier import load_on
from lowland.inference.files import Classified, classified
from lowland.inference.sorting import Sorter


class _Row(NamedTuple):
    path: str
    label: int
    confidence: float
    best: float
    """The confidence of that image's likeliest class."""
    rank: int


def predict(
    run: Path, places: list[Path], top: int, accuracy: float | None, sort: Path | None, device: str, trust_code: bool
) -> None:
    """Prints each image's rows, and then a summary. An image that is too unsure for `accuracy` gets no label."""
    model = load_on(hardware.best_device(device), RunFolder(expanded(run)), trust_code)
    least = least_confidence(model.run, accuracy) if accuracy else 0.0
    sorter = Sorter(expanded(sort), model.classes, abstains=bool(accuracy)) if sort else None
    paths, faults = [path for place in places for path in images_in(place)], dict[str, str]()
    if sorter:
        paths = sorter.without_copies(paths, places)
    summary, waiting = model.summary(), list[_Row]()

    def print_waiting() -> None:
        for row in waiting:
            label = model.classes[row.label] if row.best >= least else None
            print(csv_row([path_for_csv(row.path), for_csv(label or ""), f"{row.confidence:.6f}"]))
            if sorter and not row.rank:
                sorter.copy(row.path, label)
        waiting.clear()
        sys.stdout.flush()

    print(csv_row(["path", "label", "confidence"]))
    with progress("predicting", len(paths), "images") as bar:
        for chunk in classified(model.backbone, model.pixel_range, paths):
            summary.add(chunk.logits, chunk.features)
            waiting += _rows_of(chunk, top)
            if not accuracy:  # whether a promise holds is known only once all images are seen
                print_waiting()
            faults |= chunk.faults
            bar.advance(len(chunk.paths) + len(chunk.faults))
    if accuracy:
        least = summary.still_least(least, accuracy)
    print_waiting()
    if summary.predicted:
        note("\n".join(summary.lines(least)))
    if faults:
        first, *others = sorted(faults)
        more = f" There is no row for {some(others, 20)} either." if others else ""
        raise InputError(f"{faults[first]}{more} All other images have their rows.")


def _rows_of(chunk: Classified, top: int) -> Iterator[_Row]:
    best = chunk.logits.softmax(1).topk(min(top, chunk.logits.shape[1]))
    for path, confidences, labels in zip(chunk.paths, best.values.tolist(), best.indices.tolist(), strict=True):
        for rank, (label, confidence) in enumerate(zip(labels, confidences, strict=True)):
            yield _Row(path, label, confidence, confidences[0], rank)
