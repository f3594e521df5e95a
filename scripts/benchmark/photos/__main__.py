"""Scores the head of `ssl/photos` on twelve data sets, beside plain baselines on the same features.

python -m scripts.benchmark.photos SETS [KEY=VALUE ...]

SETS has a folder for each set in `sets.py`. A sample of each is embedded once, and then stays in the cache.
"""

import json
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowland.commands.inference.files import classified
from lowland.run.recipes import load_recipe
from lowland.run.stages.backbone import embedder
from lowland.run.stages.head import texts_of
from lowland.utils.messages import progress
from lowland.utils.process import tune_process
from scripts.benchmark.photos.heaps import OTHER, SCENARIOS, Embedded, Heap, baselines, fitted, heaps
from scripts.benchmark.photos.sets import WORDS, sample_of

FRESH_SEEDS, TUNING_SEEDS = range(5), range(10, 11)
Scores = dict[str, dict[str, float]]
"""By scenario and by set."""


def embedded(folder: Path, overrides: list[str]) -> dict[str, Embedded]:
    backbone, sets = embedder(load_recipe("ssl/photos", f"data.source={folder}", *overrides), channels=3), {}
    with progress("embedding", len(WORDS), "sets") as bar:
        for name in WORDS:
            files, labels, words = sample_of(folder / name)
            features = torch.cat([chunk.features for chunk in classified(backbone, None, list(map(str, files)))])
            sets[name] = Embedded(features.cpu(), labels, texts_of(backbone, words, {}), backbone.widths)
            bar.advance()
    return sets


def predictions(heap: Heap, **parameters: Any) -> np.ndarray:
    return fitted(heap, **parameters).predict(heap.features)


def by_set(sets: dict[str, Embedded], scenario: str, seeds: range, score: Callable[[Heap], float]) -> dict[str, float]:
    scores = {name: list(map(score, heaps(sets, name, SCENARIOS[scenario], seeds))) for name in sets}
    return {name: 100 * float(np.mean(own)) for name, own in scores.items() if own}


def accuracies(
    sets: dict[str, Embedded], scenario: str, seeds: range, method: Callable[[Heap], np.ndarray]
) -> dict[str, float]:
    return by_set(sets, scenario, seeds, lambda heap: heap.accuracy(method(heap)))


def compare(sets: dict[str, Embedded], earlier: Scores) -> Scores:
    """Prints a table for each scenario, and returns Lowland's scores."""
    ours = {}
    for scenario in SCENARIOS:
        ours[scenario] = accuracies(sets, scenario, FRESH_SEEDS, predictions)
        rows = {name: accuracies(sets, scenario, FRESH_SEEDS, each) for name, each in baselines(scenario).items()}
        rows |= {"earlier": earlier[scenario]} if earlier else {}
        rows["Lowland"] = ours[scenario]
        if scenario == "names":
            rows["called other"] = by_set(sets, scenario, FRESH_SEEDS, lambda heap: np.mean(predictions(heap) == OTHER))
        print(f"\n{scenario:24}", "  mean", *(f"{name:>6.6}" for name in ours[scenario]))
        for name, row in rows.items():
            print(f"{name:24}", *(f"{each:6.1f}" for each in (np.mean(list(row.values())), *row.values())), flush=True)
    return ours


def vary(sets: dict[str, Embedded], choices: list[str]) -> None:
    """Prints each value's mean score, and the mean where each set gets the value that the other sets prefer."""

    def mean_by_set(**parameters: Any) -> list[float]:
        scores = [accuracies(sets, each, TUNING_SEEDS, partial(predictions, **parameters)) for each in SCENARIOS]
        return [float(np.mean([own[name] for own in scores if name in own])) for name in sets]

    default = mean_by_set()
    for choice in choices:
        name, _, texts = choice.partition("=")
        scores = np.array([default, *(mean_by_set(**{name: value}) for value in json.loads(f"[{texts}]"))])
        preferred = (scores.sum(1, keepdims=True) - scores).argmax(0)
        means = ", ".join(
            f"{value} {mean:.2f}" for value, mean in zip(["default", *texts.split(",")], scores.mean(1), strict=True)
        )
        print(f"{name}: {means}; left out {scores[preferred, range(len(sets))].mean():.2f}", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="SETS")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="keys of ssl/photos")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write Lowland's scores, for a later --beside")
    parser.add_argument("--beside", type=Path, metavar="FILE", help="show the scores of an earlier commit too")
    parser.add_argument("--vary", nargs="+", metavar="NAME=A,B", help="try these values of the head's parameters")
    arguments = parser.parse_args()
    tune_process()
    sets = embedded(arguments.folder, arguments.overrides)
    if arguments.vary:
        vary(sets, arguments.vary)
        return
    scores = compare(sets, json.loads(arguments.beside.read_text()) if arguments.beside else {})
    if arguments.save:
        arguments.save.write_text(json.dumps(scores))


if __name__ == "__main__":
    main()
