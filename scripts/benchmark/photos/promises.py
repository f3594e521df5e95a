"""How often `--accuracy` and `--recall` hold: `python -m scripts.benchmark.photos.promises SETS [KEY=VALUE ...]`.

Each run has 16 labels for each class, and predicts its other images. A shifted batch has the hardest quarter of the
classes ten times as often. A new class has neither a name nor a label. A recall takes 32 labels for each class.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from lowland.commands.inference.summary import Summary
from lowland.heads.appearance import Appearance
from lowland.heads.calibration import HeldOut, confidence_of, fit_temperature, recall_threshold
from lowland.utils.messages import quietly
from lowland.utils.process import tune_process
from scripts.benchmark.photos.__main__ import embedded
from scripts.benchmark.photos.heaps import Heap, fitted, heaps

SEEDS, LABELS, ACCURACY, LEAST_ACCURACY, RECALL, LEAST_RECALL = range(10), 16, 0.95, 0.93, 0.9, 0.87
FOR_A_RECALL = 32
WANTED = {"elpv": 0, "malaria": 0}  # the defective cells, and the parasitized ones


def promised(heap: Heap, wanted: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns masks of the unlabeled images that are right, that are kept, and that are flagged as `wanted`."""
    classifier, new = fitted(heap), heap.features[np.flatnonzero(heap.given < 0)]
    folds = classifier.cross_validate()
    assert folds
    rows, labels, classes = folds.rows, heap.given[folds.rows], len(classifier.classes_)
    temperature, own = fit_temperature(folds.logits, torch.from_numpy(labels)), heap.features[rows]
    held_out = HeldOut(
        temperature, "", None, rows, labels, folds.logits.argmax(1).numpy(), confidence_of(folds.logits, temperature)
    )
    appearance = Appearance.of(own, classifier.head_(own).argmax(1), classes, torch.zeros(len(own)))
    summary, logits = (
        Summary(list(map(str, classifier.classes_)), held_out, appearance),
        classifier.head_(new).detach() / temperature,
    )
    summary.add(logits, new)
    flagged = np.zeros(len(new), bool)
    if wanted is not None:
        scores = (folds.logits / temperature).softmax(1)[:, wanted].numpy()[labels == wanted]
        flagged = (
            (logits.softmax(1)[:, wanted] >= recall_threshold(scores, RECALL)) | (logits.argmax(1) == wanted)
        ).numpy()
    right = classifier.classes_[summary.predicted] == heap.truth[heap.given < 0]
    return right, summary.vouched_for(held_out.thresholds(ACCURACY, classes), ACCURACY), flagged


def holds(right: np.ndarray, kept: np.ndarray, weights: np.ndarray | int = 1) -> bool:
    return bool((weights * kept * right).sum() >= LEAST_ACCURACY * (weights * kept).sum())


def main() -> None:
    tune_process()
    sets = embedded(Path(sys.argv[1]), sys.argv[2:])
    for name in sets:
        figures = defaultdict(list)
        for heap in heaps(sets, name, ("even", LABELS), SEEDS):
            (right, kept, _), truth = promised(heap, None), heap.truth[heap.given < 0]
            recalls = np.bincount(truth, right) / np.bincount(truth)
            is_hard = np.isin(truth, recalls.argsort(kind="stable")[: max(1, len(recalls) // 4)])
            found = {"accuracy": right.mean(), "kept": kept.mean(), "holds": holds(right, kept)}
            found["holds when shifted"] = holds(right, kept, np.where(is_hard, 10, 1))
            for key, value in found.items():
                figures[key].append(value)
        for heap in heaps(sets, name, ("unnamed", LABELS), SEEDS):
            figures["holds with a new class"].append(holds(*promised(heap, None)[:2]))
        for heap in heaps(sets, name, ("even", FOR_A_RECALL), SEEDS if name in WANTED else SEEDS[:0]):
            flagged, is_wanted = promised(heap, WANTED[name])[2], heap.truth[heap.given < 0] == WANTED[name]
            figures["recall holds"].append(flagged[is_wanted].mean() >= LEAST_RECALL)
            figures["false alarms"].append(flagged[~is_wanted].mean())
        print(f"{name}:", ", ".join(f"{key} {np.mean(values):.0%}" for key, values in figures.items()), flush=True)


if __name__ == "__main__":
    with quietly():
        main()
