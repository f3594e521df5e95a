"""Makes a published table, in full or in the minutes that you have."""

import math
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NamedTuple

from lowland.commands.report import report, tables_of
from lowland.commands.report.formats import as_text, caption_of, grid_of, notes_of
from lowland.commands.sweep import Resources, sweep
from lowland.commands.sweep.estimate import estimate_seconds
from lowland.commands.sweep.plan import Job, plan
from lowland.run.recipes import load_recipe
from lowland.run.recipes.keys import split_overrides
from lowland.utils.files import read_json, write_json
from lowland.utils.formatting import as_lines
from lowland.utils.messages import InputError, Stopped, TrainingError, duration, note

FIXMATCH_CURVE = {16_000: 83.0, 32_000: 89.6, 65_000: 92.2, 257_000: 94.8}


class Table(NamedTuple):
    sweeps: dict[str, list[str]]
    """For each data set, the recipe and the keys of each of its sweeps."""
    draws: int = 1
    select: str = "source"
    seeds: int = 3
    metric: str = "accuracy"
    reproduces: str = ""
    """The published row that its one row stands beside, as the start of `METHOD, SOURCE`."""


def _domainbed(recipe: str, methods: str) -> Table:
    names = "VLCS", "pacs", "office-home", "terra_incognita", "domainnet"
    sweeps = {name: [f"{recipe} data.source={name} method={methods}"] for name in names}
    sweeps["domainnet"][0] += " evaluate_every=1000 batch_size=32"
    return Table(sweeps, draws=20)


FEW, FULL = "method=erm,iam,fixmatch,fixmatch+iam data.labels=", "method=erm,sam,asam,iam,iam-s"
ABLATION = "domaingen/sft-vit-b16 data.source=office-home"
ZERO_SHOT = {
    "pacs": ["domaingen/clip steps=0 data.val=null"],
    "cifar10": ["ssl/clip"],
    "cifar100": ["ssl/clip data.source=cifar100"],
}
LINEAR = "ssl/dinov2 data.source=cifar10 data.val=0.1 model.fit_head=probe"
TABLES = {
    # For a CPU.
    "clip-zero-shot": Table(ZERO_SHOT, seeds=1, reproduces="Zero-shot"),
    "clip-trained": Table({"pacs": ["domaingen/clip"]}, reproduces="ERM, Li et al. 2025, CLIP"),
    "dinov2-linear": Table({"cifar10": [LINEAR]}, seeds=1, reproduces="Linear probe, Oquab"),
    "rotated-mnist": Table({"mnist": ["domaingen/rotated-mnist method=erm"]}, seeds=1, reproduces="ERM, DomainBed"),
    "colored-mnist": Table({"mnist": ["domaingen/colored-mnist method=erm"]}, seeds=1, reproduces="ERM, DomainBed"),
    # For GPUs.
    "iam-few-labels": Table(
        {"cifar10": [f"ssl/iam-cifar10 {FEW}250,4000"], "cifar100": [f"ssl/iam-cifar100 {FEW}2500,10000"]}
    ),
    "iam-all-labels": Table(
        {name: [f"ssl/iam-{name}-full {FULL}"] for name in ("cifar10", "cifar100", "fashion-mnist", "svhn")},
        select="oracle",
    ),
    "iam-imagenet": Table(
        {"imagenet": [f"ssl/iam-imagenet-full {keys}" for keys in ("method=iam-s", "method=erm steps=250400")]},
        metric="val_accuracy",  # ImageNet's test images have no labels
    ),
    "sft-resnet50": _domainbed("domaingen/sft-resnet50", "erm,sam,sagm,sft"),
    "sft-vit-b16": _domainbed("domaingen/sft-vit-b16", "erm,sam,sft"),
    "sft-vit-l14": _domainbed("domaingen/sft-vit-l14", "erm,sam,sft"),
    "sft-ablation": Table(
        {"office-home": [f"{ABLATION} method=sam label_smoothing=0,0.1", f"{ABLATION} method=sft sft.lambda2=0,0.7"]}
    ),
}


def jobs_of(arguments: Namespace, out: Path, halvings: int | None) -> list[Job]:
    """With any `halvings` of the steps, there is one seed and no search."""
    table, jobs = TABLES[arguments.table], []
    repeats = (table.seeds, table.draws) if halvings is None else (1, 1)
    for name in arguments.only or table.sweeps:
        for recipe, *own in map(str.split, table.sweeps[name]):
            keys = split_overrides(own) | split_overrides(arguments.overrides)
            usual = load_recipe(recipe, "data.source=digits").settings
            if halvings and int(keys.get("steps", usual.steps)):
                for key in ("steps", "evaluate_every", "log_every"):
                    keys[key] = str(math.ceil(int(keys.get(key, getattr(usual, key))) / 2**halvings))
                keys["evaluate_every"] = keys["steps"]  # or scoring would take all the time
            overrides = [f"{key}={text}" for key, text in keys.items()]
            jobs += plan(recipe, overrides, out / name, *repeats, cross_domain=False)
    return jobs


def halvings_for(arguments: Namespace, out: Path) -> int:
    """They are stored, since another timing would start other runs."""
    if not (stored := out / "scale.json").exists():
        jobs = jobs_of(arguments, out, 0)
        share = 60 * arguments.minutes * (arguments.jobs or 1) * arguments.nproc / estimate_seconds(jobs)
        out.mkdir(parents=True, exist_ok=True)
        write_json(stored, {"halvings": max(0, math.ceil(-math.log2(share)))})
    return read_json(stored)["halvings"]


def beside_published(out: Path, reproduces: str) -> str:
    """Lays out the one row of the runs on a data set, the published row, and their difference."""
    (table,) = tables_of([out], published=True)
    ours, *others = table.rows
    theirs = next((row for row in others if f"{row.method}, {row.published}".startswith(reproduces)), None)
    if theirs is None or not all(row.published for row in others):
        return as_text(caption_of(table), grid_of(table, str), notes_of(table))
    grid = [[table.dataset], ["Lowland"], [f"{theirs.method}, published ({theirs.published})"], ["difference"]]
    for column in table.columns:
        own, published = (row.cells["accuracy"][column].mean for row in (ours, theirs))
        texts = [column or "accuracy", "n/a" if own is None else f"{100 * own:.1f}", "", ""]
        if own is not None and published is not None:
            texts[2:] = f"{100 * published:.1f}", f"{round(100 * own, 1) - 100 * published:+z.1f}"
        for row, text in zip(grid, texts, strict=True):
            row.append(text)
    return as_lines(grid)


def reproduce(arguments: Namespace) -> None:
    table = TABLES[arguments.table]
    if unknown := set(arguments.only or ()) - table.sweeps.keys():
        raise InputError(f"{arguments.table} has no data set '{min(unknown)}'. Choose from: {', '.join(table.sweeps)}.")
    names = arguments.only or list(table.sweeps)
    if "data.source" in split_overrides(arguments.overrides) and len(names) > 1:
        raise InputError(f"data.source names one data set. Say which with --only: {', '.join(names)}.")
    if arguments.minutes is not None and arguments.minutes <= 0:
        raise InputError("--minutes must be above 0. Leave it out for the full table.")
    scale = [*sorted(arguments.only or ()), f"{arguments.minutes:g}-minutes"] if arguments.minutes else []
    out = arguments.out / "-".join([arguments.table, *scale])
    jobs = jobs_of(arguments, out, halvings_for(arguments, out) if arguments.minutes else None)
    steps = jobs[0].recipe.settings.steps
    if arguments.minutes:
        note(f"To fit {duration(60 * arguments.minutes)}: one seed, no search, and {steps:,} steps a run.")
    sweep(jobs, out, Resources(arguments.nproc, arguments.jobs, None), arguments.dry_run)
    if arguments.dry_run:
        return
    if table.reproduces:
        print("\n\n".join(beside_published(out / name, table.reproduces) for name in names))
    else:
        print(report([out], rule=table.select, metrics=table.metric, published=True))
    if arguments.minutes and arguments.table == "iam-few-labels":
        curve = ", ".join(f"{accuracy:g} after {step:,}" for step, accuracy in FIXMATCH_CURVE.items())
        print(f"These runs have {steps:,} steps. Published for FixMatch on CIFAR-10 with 250 labels: about {curve}.")


def main(argv: list[str]) -> int:
    parser = ArgumentParser("scripts/reproduce", description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run, such as data.source=DIR")
    parser.add_argument("--only", action="append", metavar="SET", help="one of the table's data sets")
    parser.add_argument("--minutes", type=float, help="shorten the runs until the table takes about this long")
    parser.add_argument("--dry-run", action="store_true", help="only count the runs and estimate their time")
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at once")
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="processes for each run")
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"), metavar="DIR")
    try:
        reproduce(parser.parse_intermixed_args(argv))
    except (InputError, TrainingError, Stopped) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
