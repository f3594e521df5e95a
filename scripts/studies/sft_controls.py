"""SFT beside its controls, by fine-tuning: `python -m scripts.studies.sft_controls PACS OUT [KEY=VALUE ...]`.

For each held-out domain, ERM, SAM, smoothing and SFT each try three values of their own key, and keep the one that does
best on the source domains' validation images. Every row then runs with fresh seeds. The same command resumes, and
`--domains` shares the work among processes. It prints Markdown.
"""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import sem

import lowland
from lowland.run.folder.result import Result
from lowland.run.recipes import load_recipe
from lowland.run.recipes.keys import Override
from lowland.run.recipes.naming import run_path, texts_of
from lowland.utils.process import tune_process

Keys = dict[str, Any]
Train = Callable[[Keys, int], Result]

RECIPE = "domaingen/pacs-cpu"
DOMAINS = ["art_painting", "cartoon", "photo", "sketch"]
TUNING_SEED, SEEDS = 10, [2, 3, 4]  # 0 and 1 were seen while the recipe was chosen
SMALLER = "data.image_size=96", "steps=200"
CLIP = {"sft.model": "open-clip:hf-hub:timm/vit_base_patch32_clip_224.openai", "sft.frozen": True}
# With no weight on sharpness, measuring it once is enough.
NO_FEEDBACK = {"sft.lambda1": 0, "sft.lambda2": 0, "sft.every": 10**6}


def run(out: Path, overrides: list[str], domain: str, keys: Keys, seed: int) -> Result:
    given: list[Override] = [*overrides, keys, {"data.test_domain": domain, "seed": seed}]
    return lowland.train(RECIPE, *given, out=out / run_path(load_recipe(RECIPE, *given), texts_of(given)))


def tuned(train: Train, keys: Keys, key: str, values: list[float]) -> Keys:
    return max((keys | {key: value} for value in values), key=lambda draw: train(draw, TUNING_SEED).val_accuracy or 0)


def rows(train: Train) -> dict[str, Keys]:
    """Returns each row's keys. Smoothing and SFT start from SAM's choice, and the other rows from SFT's."""
    erm = tuned(train, {"method": "erm"}, "optimizer.lr", [3e-4, 1.5e-4, 6e-4])
    sam = tuned(train, {"method": "sam"}, "sam.rho", [0.05, 0.02, 0.1])
    smoothing = tuned(train, sam, "label_smoothing", [0.05, 0.15, 0.3])
    sft = tuned(train, sam | {"method": "sft"}, "sft.alpha", [100, 20, 4])
    # A fitted head hardly moves in so few steps, so the feedback is tested on a whole refiner.
    whole = sft | {"sft.frozen": False, "sft.every": 1}
    return {
        "ERM": erm,
        "SAM": sam,
        "SAM with smoothing": smoothing,
        "SFT": sft,
        "SFT with a whole refiner, in every step": whole,
        "The same with λ2 = 0": whole | {"sft.lambda2": 0},
        "The same with both λ at 0": whole | NO_FEEDBACK,
        "SFT with a head on CLIP": sft | CLIP,
        "SAM, distilling that head": sft | CLIP | NO_FEEDBACK | {"sft.targets": "refiner", "sft.alpha": 1},
    }


def print_table(results: dict[str, list[Result]]) -> None:
    """Each row has its results by seed, and within a seed by domain."""

    def by_seed(row: str, field: str) -> np.ndarray:
        return np.reshape([getattr(result, field) for result in results[row]], (len(SEEDS), -1)).mean(1)

    print("| | TFLOPs | Validation | Held out | Against SAM |\n|---|---|---|---|---|")
    for row in results:
        cost, val = by_seed(row, "flops").mean() / 1e12, 100 * by_seed(row, "val_accuracy").mean()
        own = 100 * by_seed(row, "test_accuracy")
        gain = own - 100 * by_seed("SAM", "test_accuracy")
        against = "" if row == "SAM" else f"{gain.mean():+.1f} ± {sem(gain):.1f}"
        print(f"| {row} | {cost:.0f} | {val:.1f} | {own.mean():.1f} ± {sem(own):.1f} | {against} |")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--domains", nargs="+", default=DOMAINS)
    given = parser.parse_args()
    tune_process()  # as the command does
    overrides = [f"data.source={given.source}", *SMALLER, *given.overrides]

    trains = [partial(run, given.out, overrides, domain) for domain in given.domains]
    chosen = [rows(train) for train in trains]
    results: dict[str, list[Result]] = {row: [] for row in chosen[0]}
    for seed in SEEDS:
        for train, of_domain in zip(trains, chosen, strict=True):
            for row, keys in of_domain.items():
                results[row].append(train(keys, seed))
    print_table(results)


if __name__ == "__main__":
    main()
