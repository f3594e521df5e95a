"""IAM and SFT beside their baselines, on the built-in digits and offline."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from rich import box
from rich.table import Table
from scipy import stats

from lowland.run.training import train
from lowland.utils.messages import note, quietly, stdout
from lowland.utils.process import tune_process

SEEDS = (0, 1, 2)
# Each job's recipe, and the keys of its rows. A row's baseline is the one before it.
JOBS = {
    "Few labels: 40 of 4,000 digits": (
        "ssl/digits steps=300",
        {
            "labels alone": "method=erm",
            "with strong views": "method=erm data.strong_labeled=true",
            "FixMatch": "method=fixmatch",
            "FixMatch + IAM": "method=fixmatch+iam",
        },
    ),
    "A new domain: trained on digits turned by 0° to 60°, tested at 75°": (
        "domaingen/digits data.test_domain=75",
        {"plain training": "method=erm", "SAM": "method=sam", "SFT": "method=sft"},
    ),
}


def demo(out: Path) -> None:
    note(f"Training {len(SEEDS) * sum(len(rows) for _, rows in JOBS.values())} short runs.")
    # Such small networks cannot keep two threads busy, so the seeds run side by side.
    with ProcessPoolExecutor(len(SEEDS), get_context("spawn"), initializer=_start_process) as pool:
        tables = [(title, _table(*job, out, pool)) for title, job in JOBS.items()]
    note("")
    for title, table in tables:
        stdout.print(title, table)
    stdout.print(f"± is the standard error over {len(SEEDS)} seeds. Each verdict is a paired t-test at 5%.")
    note(f"See the curves with: tensorboard --logdir {out}")


def _start_process() -> None:
    torch.set_num_threads(1)
    tune_process()


def _accuracy(keys: str, row: str, seed: int, out: Path) -> float:
    recipe, *overrides = keys.split()
    folder = out.joinpath(recipe.replace("/", "-"), *row.split(), f"seed={seed}")
    with quietly():
        result = train(recipe, *overrides, *row.split(), f"seed={seed}", "workers=0", out=folder)
    note(f"seed {seed}, {result}")
    return 100 * (result.accuracy or 0)


def _table(keys: str, rows: dict[str, str], out: Path, pool: ProcessPoolExecutor) -> Table:
    table, scores = Table("", "test accuracy", "gain over the row above", "", box=box.SIMPLE), []
    for name, row in rows.items():
        runs = [pool.submit(_accuracy, keys, row, seed, out) for seed in SEEDS]
        scores.append(np.array([run.result() for run in runs]))
        gain = verdict(scores[-1] - scores[-2]) if len(scores) > 1 else ()
        table.add_row(name, f"{scores[-1].mean():.1f} ± {stats.sem(scores[-1]):.1f} %", *gain)
    return table


def verdict(gains: np.ndarray) -> tuple[str, str]:
    """Returns the mean of paired gains with its error, and whether a t-test at 5% tells it from noise."""
    clear = abs(gains.mean()) > stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    return f"{gains.mean():+.1f} ± {stats.sem(gains):.1f}", "more than noise" if clear else "could be noise"
