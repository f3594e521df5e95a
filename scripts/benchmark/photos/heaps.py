"""The heaps that the benchmark makes of a set's features, and the baselines that sort them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading
from torch import Tensor
from torch.nn.functional import normalize

from lowland import FewLabelClassifier

OTHER, JUNK_SHARE, UNEVENNESS = 1000, 0.25, 10
ALIKE = {"mnist", "mnist-m"}  # neither is junk to the other


class Embedded(NamedTuple):
    features: Tensor
    labels: np.ndarray
    texts: dict[str, Tensor]
    """As `FewLabelClassifier.fit` takes them."""
    widths: list[int]


class Heap(NamedTuple):
    features: Tensor
    truth: np.ndarray
    given: np.ndarray
    """The labels that the user has given, and -1 for the other images."""
    texts: dict[str, Tensor]
    widths: list[int]

    def accuracy(self, predicted: np.ndarray) -> float:
        return float((predicted == self.truth)[self.given < 0].mean())


SCENARIOS = {
    "names": ("even", 0),
    "names, uneven": ("uneven", 0),
    "names, absent classes": ("absent", 0),
    "names, junk": ("junk", 0),
    "4 labels": ("even", 4),
    "4 labels, uneven": ("uneven", 4),
    "4 labels, junk": ("junk", 4),
    "4 labels, unnamed class": ("unnamed", 4),
    "16 labels": ("even", 16),
}
"""Each has a kind of pool, and so many labels for each class."""


def heaps(sets: dict[str, Embedded], name: str, scenario: tuple[str, int], seeds: range) -> Iterator[Heap]:
    (kind, count), (features, labels, texts, widths) = scenario, sets[name]
    classes = len(texts["texts"])
    if kind in ("absent", "unnamed") and classes < 3:
        return
    for seed in seeds[:1] if scenario == ("even", 0) else seeds:
        generator = np.random.default_rng(seed)
        rows = [generator.permutation(np.flatnonzero(labels == label)) for label in range(classes)]
        if kind == "uneven":
            shares = generator.permutation(np.geomspace(1, 1 / UNEVENNESS, classes))
            rows = [own[: count + round(share * (len(own) - count))] for own, share in zip(rows, shares, strict=True)]
        if kind == "absent":
            rows = [rows[label] for label in generator.permutation(classes)[: (classes + 1) // 2]]
        order = np.concatenate(rows)
        own, truth, own_texts = features[order], labels[order], texts
        is_given = np.concatenate([np.arange(len(each)) < count for each in rows])
        if kind == "unnamed":
            lost = generator.integers(classes)
            truth = np.where(truth == lost, OTHER, truth - (truth > lost))
            own_texts = texts | {"texts": texts["texts"][np.arange(classes) != lost]}
        given = np.where(is_given & (truth != OTHER), truth, -1)
        if kind == "junk":
            foreign = torch.cat([each.features for key, each in sets.items() if key != name and {key, name} != ALIKE])
            junk = foreign[generator.permutation(len(foreign))[: round(len(own) * JUNK_SHARE / (1 - JUNK_SHARE))]]
            own = torch.cat([own, junk])
            truth, given = np.append(truth, [OTHER] * len(junk)), np.append(given, [-1] * len(junk))
        yield Heap(own, truth, given, own_texts, widths)


def fitted(heap: Heap, **parameters: Any) -> FewLabelClassifier:
    classifier = FewLabelClassifier(other=OTHER, widths=heap.widths, **parameters)
    return classifier.fit(heap.features, heap.given, classes=range(len(heap.texts["texts"])), **heap.texts)  # type: ignore[arg-type]


def zero_shot(heap: Heap) -> np.ndarray:
    return (heap.features[:, : heap.widths[0]] @ heap.texts["texts"].T).argmax(1).numpy()


def logistic_regression(heap: Heap) -> np.ndarray:
    inputs, known = _standardized(heap), heap.given >= 0
    return LogisticRegression(C=10, max_iter=1000).fit(inputs[known], heap.given[known]).predict(inputs)


def label_spreading(heap: Heap) -> np.ndarray:
    return (
        LabelSpreading("knn", n_neighbors=7, alpha=0.8, max_iter=200).fit(_standardized(heap), heap.given).transduction_
    )


def _standardized(heap: Heap) -> np.ndarray:
    """Returns the features that Lowland's head has, with each block centered and at unit length."""
    blocks = (heap.features - heap.features.mean(0)).split(heap.widths, 1)
    return torch.cat(list(map(normalize, blocks)), 1).numpy()


def baselines(scenario: str) -> dict[str, Callable[[Heap], np.ndarray]]:
    with_labels = {"logistic regression": logistic_regression, "label spreading": label_spreading}
    return {"zero-shot": zero_shot, **(with_labels if SCENARIOS[scenario][1] else {})}
