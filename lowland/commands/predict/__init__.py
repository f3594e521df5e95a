"""`lowland predict`: rows of CSV for files and folders of images."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lowland.commands.inference.classifier import load_on
from lowland.commands.inference.files import Classified, classified
from lowland.commands.inference.summary import Recall, thresholds_for
from lowland.commands.predict.painting import Painter
from lowland.commands.predict.sorting import Sorter
from lowland.data.sources.listing import images_in
from lowland.run.folder.run_folder import RunFolder
from lowland.utils import hardware
from lowland.utils.files import expanded
from lowland.utils.formatting import csv_row, for_csv, path_for_csv
from lowland.utils.messages import InputError, note, progress, some, warn


class _Answer(NamedTuple):
    path: str
    hash: int
    labels: list[int]
    """The image's own label comes first."""
    confidences: list[float]


def predict(
    run: Path,
    places: list[Path],
    top: int,
    accuracy: float | None,
    recall: tuple[str, float] | None,
    sort: Path | None,
    heatmaps: Path | None,
    device: str,
    trust_code: bool,
) -> None:
    """Prints each image's rows, and then a summary. An image that is too unsure for `accuracy` gets no label."""
    model = load_on(hardware.best_device(device), RunFolder(expanded(run)), trust_code)
    thresholds = thresholds_for(model.run, model.classes, accuracy) if accuracy else None
    wanted = Recall.of(model.run, model.classes, *recall) if recall else None
    sorter = Sorter(expanded(sort), model.classes, abstains=bool(accuracy)) if sort else None
    paths, faults = [path for place in places for path in images_in(place)], dict[str, str]()
    if sorter:
        paths = sorter.without_copies(paths, places)
        sorter.expect(paths)
    painter = Painter(model, expanded(heatmaps), paths) if heatmaps else None
    summary, waiting, kept = model.summary(), list[_Answer](), list[int]()

    def give(answer: _Answer, is_kept: bool = True) -> None:
        names = [model.classes[label] if is_kept else "" for label in answer.labels]
        for name, confidence in zip(names, answer.confidences, strict=True):
            print(csv_row([path_for_csv(answer.path), for_csv(name), f"{confidence:.6f}"]))
        if is_kept:
            kept.append(answer.labels[0])
        if sorter:
            sorter.place(answer.path, answer.hash, names[0])
        if painter:
            painter.draw(answer.path, answer.labels[0])

    print(csv_row(["path", "label", "confidence"]))
    with progress("predicting", len(paths), "images") as bar:
        for chunk in classified(model.backbone, model.pixel_range, paths):
            summary.add(chunk.logits, chunk.features)
            for answer in _answers_of(chunk, top, wanted):
                if accuracy:  # whether a promise holds is known only once all images are seen
                    waiting.append(answer)
                else:
                    give(answer)
            sys.stdout.flush()
            faults |= chunk.faults
            bar.advance(len(chunk.paths) + len(chunk.faults))
    if accuracy and thresholds is not None:
        for answer, is_kept in zip(waiting, summary.vouched_for(thresholds, accuracy), strict=True):
            give(answer, is_kept)
        sys.stdout.flush()
    if sorter:
        sorter.tell_of_left()
    if summary.predicted:
        counts, verdict = summary.lines(kept)
        note(counts if wanted else f"{counts}\n{verdict}")
        if wanted and summary.breaks_promises():
            warn("These images look unlike the run's held-out images, so the recall on them is unknown.")
    if faults:
        first, *others = sorted(faults)
        more = f" There is no row for {some(others, 20)} either." if others else ""
        raise InputError(f"{faults[first]}{more} All other images have their rows.")


def _answers_of(chunk: Classified, top: int, wanted: Recall | None) -> Iterator[_Answer]:
    if chunk.paths:
        probabilities = chunk.logits.softmax(1)
        labels = (
            (wanted.ranks(probabilities) if wanted else probabilities).topk(min(top, probabilities.shape[1])).indices
        )
        yield from map(_Answer, chunk.paths, chunk.hashes, labels.tolist(), probabilities.gather(1, labels).tolist())
