"""The figures of `ssl/dinov2` that no sweep gives: `python scripts/dinov2.py STUDY FOLDER [KEY=VALUE ...]`.

FOLDER has `train.parquet` and `test.parquet`, with columns `img` and `label`. STUDY is skew, suggest, trust or lora.
"""

import csv
import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, Value
from scipy.stats import sem

import lowland
from lowland.cli import main as command
from lowland.common.data.images import Rows
from lowland.common.runs.result import Result
from lowland.common.runs.run_folder import RunFolder
from lowland.inference.evaluate import own_predictions
from lowland.inference.predict import least_confidence
from lowland.recipes import stored_recipe

RECIPE, ALONE, SEEDS, LABELS = "ssl/dinov2", "model.fit_head=probe", 5, 40
Figures = Iterator[dict[str, float]]


class Study:
    def __init__(self, folder: str, *overrides: str) -> None:
        self.source, self.overrides = f"data.source={folder}", overrides
        self.train, self.test = (Dataset.from_parquet(f"{folder}/{split}.parquet") for split in ("train", "test"))
        self.labels = np.array(self.train["label"])

    def skew(self) -> Figures:
        """The pool's classes fall off from 20 to 1, in an order that the seed picks. Labels and test set stay even."""
        for seed in range(SEEDS):
            random, counts = np.random.default_rng(seed), np.bincount(self.labels)
            sizes = counts.min() * random.permutation(np.geomspace(1, 1 / 20, len(counts)))
            kept = [random.permutation(np.flatnonzero(self.labels == c))[: round(n)] for c, n in enumerate(sizes)]
            labeled = np.concatenate([rows[: LABELS // len(counts)] for rows in kept])
            ours, alone = (self._accuracy(labeled, np.concatenate(kept), *keys) for keys in ((), (ALONE,)))
            yield {"accuracy": ours, "labels alone": alone, "gain": ours - alone}

    def suggest(self) -> Figures:
        """Neither way of picking sees a label, so either may miss a class."""
        pool = np.arange(len(self.train))
        for seed in range(SEEDS):
            with redirect_stdout(io.StringIO()) as manifest:
                command(["suggest", RECIPE, self.source, *self.overrides, f"seed={seed}", f"--count={LABELS}"])
            paths = [Path(row["path"]) for row in csv.DictReader(manifest.getvalue().splitlines())]
            picks = np.array([int(path.name.split("-")[0]) for path in paths])
            figures: dict[str, float] = {}
            at_random = np.random.default_rng(seed).choice(pool, LABELS, replace=False)
            for head, keys in (("", ()), (", labels alone", (ALONE,))):
                ours, usual = (self._accuracy(labeled, pool, *keys) for labeled in (picks, at_random))
                figures |= {f"suggested{head}": ours, f"random{head}": usual, f"gain{head}": ours - usual}
            yield figures

    def trust(self) -> Figures:
        """With 200 labels: `predict --accuracy 0.95`, and the cross-validated interval."""
        for seed in range(20):
            with self._run(self.source, "data.labels=200", f"seed={seed}") as result:
                folder = RunFolder(result.path)
                tested, _ = own_predictions(lowland.load(folder.path), stored_recipe(folder), folder)
                least = least_confidence(result.path, 0.95)
            assert tested
            assert result.cross_validation
            assert result.accuracy
            right, kept = tested.predicted == tested.labels, tested.confidence >= least
            running = np.cumsum(right[np.argsort(-tested.confidence)]) / np.arange(1, len(right) + 1)
            low, high = result.cross_validation["interval"]
            yield {
                "accuracy": result.accuracy,
                "right of kept": right[kept].mean(),
                "kept": kept.mean(),
                "kept of the best threshold's": kept.sum() / (np.flatnonzero(running >= 0.95)[-1] + 1),
                "interval's width": high - low,
                "interval holds": low <= result.accuracy <= high,
            }

    def lora(self) -> Figures:
        """Both get the same labels, so fine-tuning pays for its validation images."""
        pool, classes = np.arange(len(self.train)), np.unique(self.labels)
        for seed in range(SEEDS):
            order = np.random.default_rng(seed).permutation(pool)
            labeled = np.concatenate([order[self.labels[order] == c][: LABELS // len(classes)] for c in classes])
            frozen, tuned = (self._accuracy(labeled, pool, f"seed={seed}", form=form) for form in ("", "-lora"))
            yield {"lora": tuned, "frozen": frozen, "gain": tuned - frozen}

    def _accuracy(self, labeled: Rows, pool: Rows, *keys: str, form: str = "") -> float:
        """The test images of a class that has no label count as wrong."""
        named = self.train.select(labeled).cast_column("label", Value("string"))
        rest = self.train.select(np.setdiff1d(pool, labeled)).remove_columns("label")
        known = np.flatnonzero(np.isin(self.test["label"], self.labels[labeled]))
        with self._run(*keys, form=form, labeled=named, unlabeled=rest) as result:
            scored = lowland.evaluate(result.path, self.test.select(known).cast_column("label", Value("string")))
        return (scored.accuracy or 0) * len(known) / len(self.test)

    @contextmanager
    def _run(self, *keys: str, form: str = "", **data: Any) -> Iterator[Result]:
        with tempfile.TemporaryDirectory() as out:
            result = lowland.train(RECIPE + form, *self.overrides, *keys, **data, out=out)
            print(result, file=sys.stderr)
            yield result


def main() -> None:
    seeds = list(getattr(Study(*sys.argv[2:]), sys.argv[1])())
    for name in seeds[0]:
        values = 100 * np.array([figures[name] for figures in seeds], float)
        print(f"{name}: {values.mean():.1f} ± {sem(values):.1f}, from", *(f"{value:.1f}" for value in values))


if __name__ == "__main__":
    main()
