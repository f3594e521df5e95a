"""`lowland predict`: rows of CSV for files and folders of images, and copies of them in the folders of their labels."""

import filecmp
import os
import re
import shutil
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from lowland.commands.inference.classifier import Classifier, load_on
from lowland.commands.inference.files import Classified, classified
from lowland.commands.inference.summary import least_confidence
from lowland.data.decoding import open_image
from lowland.data.sources.listing import images_in
from lowland.run.folder.run_folder import RunFolder
from lowland.utils import hardware
from lowland.utils.files import PARTIAL, expanded, replacing
from lowland.utils.formatting import csv_row, for_csv, path_for_csv
from lowland.utils.messages import InputError, counted, note, progress, some

UNSURE = "unsure"
HEATMAP_SIDE = 448
NOT_IN_A_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|%]|^\.|[. ]$')
"""What would lead out of the folder, hide it, or be refused by Windows."""


class Sorter:
    def __init__(self, root: Path, classes: list[str], abstains: bool) -> None:
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file. Name a folder in --sort.")
        if abstains and UNSURE in map(str.casefold, classes):
            raise InputError(f"The class '{UNSURE}' would share {root / UNSURE} with the images that get no label.")
        self.root = root

    def without_copies(self, paths: list[str], places: list[Path]) -> list[str]:
        """Returns the `paths` without the copies that an earlier `--sort` has made inside one of the `places`."""
        root = self.root.resolve()
        if root in (place.resolve() for place in places):
            raise InputError(f"The copies would mix with the images in {self.root}. Name another folder in --sort.")
        if not any(root.is_relative_to(place.resolve()) for place in places):
            return paths
        kept = [path for path in paths if Path(path).parent.resolve().parent != root]
        if len(kept) < len(paths):
            note(f"Leaving out {counted(len(paths) - len(kept), 'image')} already in the folders of {self.root}.")
        return kept

    def copy(self, path: str, label: str | None) -> None:
        """Copies an image into its label's folder, unless it is there. A name that is taken gets a number."""
        source, folder = Path(path), self.root / folder_name(label or UNSURE)
        folder.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            target = folder / (source.name if number == 1 else f"{source.stem} ({number}){source.suffix}")
            if target.is_file() and filecmp.cmp(source, target, shallow=False):
                return
            if not (target.exists() or target.is_symlink()):
                break
        with NamedTemporaryFile(dir=folder, prefix=".", suffix=PARTIAL, delete=False) as file:
            partial = Path(file.name)
        try:  # so that a copy that is cut short never passes for the image
            shutil.copy2(source, partial)
            partial.rename(target)
        finally:
            partial.unlink(missing_ok=True)


def folder_name(label: str) -> str:
    """Returns the label, with each character that a folder's name cannot have written as in a URL."""
    return NOT_IN_A_NAME.sub(lambda match: f"%{ord(match[0]):02X}", label)


class Painter:
    """Writes heat maps into a new folder, in which they lie as the images do in theirs."""

    def __init__(self, model: Classifier, root: Path, paths: list[str]) -> None:
        if root.exists() and (root.is_file() or any(root.iterdir())):
            raise InputError(f"{root} exists already. Name a new folder in --heatmaps.")
        self.model, self.root = model, root
        self.source = os.path.commonpath([Path(path).parent.resolve() for path in paths])

    def draw(self, path: str, label: int) -> None:
        from lowland.models.heatmaps import heatmap  # timm and matplotlib take seconds to import

        picture = heatmap(self.model.backbone, open_image(path, self.model.pixel_range), label, HEATMAP_SIDE)
        folder = self.root / Path(path).parent.resolve().relative_to(self.source)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{Path(path).name}.jpg") as file:
            picture.save(file, "JPEG", quality=90)


class _Row(NamedTuple):
    path: str
    label: int
    confidence: float
    best: float
    """The confidence of that image's likeliest class."""
    rank: int


def predict(
    run: Path,
    places: list[Path],
    top: int,
    accuracy: float | None,
    sort: Path | None,
    heatmaps: Path | None,
    device: str,
    trust_code: bool,
) -> None:
    """Prints each image's rows, and then a summary. An image that is too unsure for `accuracy` gets no label."""
    model = load_on(hardware.best_device(device), RunFolder(expanded(run)), trust_code)
    least = least_confidence(model.run, accuracy) if accuracy else 0.0
    sorter = Sorter(expanded(sort), model.classes, abstains=bool(accuracy)) if sort else None
    paths, faults = [path for place in places for path in images_in(place)], dict[str, str]()
    if sorter:
        paths = sorter.without_copies(paths, places)
    painter = Painter(model, expanded(heatmaps), paths) if heatmaps else None
    summary, waiting = model.summary(), list[_Row]()

    def print_waiting() -> None:
        for row in waiting:
            label = model.classes[row.label] if row.best >= least else None
            print(csv_row([path_for_csv(row.path), for_csv(label or ""), f"{row.confidence:.6f}"]))
            if sorter and not row.rank:
                sorter.copy(row.path, label)
            if painter and not row.rank:
                painter.draw(row.path, row.label)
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
