"""`lowland check`: what a recipe's data holds, and what is wrong with it, without training."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.table import Column, Table

from lowland.common.data.images import Rows
from lowland.common.data.split import Split, with_labels
from lowland.common.data.table import SPLITS, ImageTable, read_table
from lowland.common.data.units import pixel_hash
from lowland.common.runs.pictures import save_view_sheet
from lowland.common.training.build import build_step
from lowland.common.utils import hardware
from lowland.common.utils.console import stdout, warn
from lowland.common.utils.errors import InputError
from lowland.common.utils.progress import progress
from lowland.recipes import Recipe

MOST_COLUMNS = 12
LISTED_DUPLICATES = 20


def check(recipe: Recipe, picture: Path) -> None:
    recipe.require_divisible(processes=1)
    settings = recipe.settings
    table = read_table(settings.data.model_copy(update={"skip_unreadable": True}))
    _print_list("Unreadable images", table.unreadable())
    if table.domain_names:
        _print_counts("Labeled images in each domain", table, table.by_domain(with_labels(table, table.rows(*SPLITS))))

    trainer = recipe.trainer(table)
    trainer.warn_of_doubts()
    split = trainer.split
    roles = {"labeled": split.labeled, "unlabeled": np.setdiff1d(split.unlabeled, split.labeled)}
    _print_counts("Images in each role", table, roles | {"validation": split.val, "test": split.test})
    duplicates = _duplicates(table, split)
    _print_list("Held-out images that are also trained on", duplicates, LISTED_DUPLICATES)

    batch = build_step(trainer, torch.device("cpu"))[1][0]
    try:
        picture.parent.mkdir(parents=True, exist_ok=True)
        save_view_sheet(batch, table.classes, list(trainer.groups(split.labeled)), picture)
        stdout.print(f"Augmented samples: {picture}")
    except OSError as error:
        warn(f"Cannot save the augmented samples as {picture}: {error.strerror}.")
    if table.faults and not settings.data.skip_unreadable:
        raise InputError("Repair or remove the unreadable images, or leave them out with data.skip_unreadable=true.")


def _print_counts(title: str, table: ImageTable, groups: dict[str, Rows]) -> None:
    groups = {name or "(none)": rows for name, rows in groups.items() if len(rows)}
    if len(groups) > MOST_COLUMNS:
        sizes = [f"{name}: {len(rows):,}, in {len(set(table.labels[rows])):,} classes" for name, rows in groups.items()]
        _print_list(title, sizes)
        return
    grid = Table("class", *(Column(name, justify="right") for name in groups), box=None, pad_edge=False)
    names = [*table.classes, "(unknown)"]
    counts = [np.bincount(table.labels[rows] % len(names), minlength=len(names)) for rows in groups.values()]
    for name, row in zip(names, np.transpose(counts), strict=True):
        if row.any() or name in table.classes:
            grid.add_row(name, *(f"{count:,}" for count in row))
    grid.add_row("(all)", *(f"{len(rows):,}" for rows in groups.values()))
    stdout.print(title, grid, "")


def _print_list(title: str, lines: list[str], most: int | None = None) -> None:
    more = [f"and {len(lines) - most:,} more"] if most and len(lines) > most else []
    stdout.print("\n  ".join([f"{title}: {len(lines) or 'none'}", *lines[:most], *more]) + "\n")


def _duplicates(table: ImageTable, split: Split) -> list[str]:
    """By their pixels, so that a copy in another lossless format counts."""

    roles = {"training": split.training, "validation": split.val, "test": split.test}
    rows_of: dict[int, list[tuple[str, int]]] = defaultdict(list)
    with (
        progress("looking for duplicates", sum(map(len, roles.values())), "images") as bar,
        ThreadPoolExecutor(hardware.cores()) as pool,
    ):
        for role, rows in roles.items():
            for chunk in np.array_split(rows, 1 + len(rows) // 256):
                for row, found in zip(chunk, pool.map(partial(pixel_hash, table), chunk), strict=True):
                    rows_of[found].append((role, row))
                bar.advance(len(chunk))
    return [
        f"{table.name_of(row)} ({role}) is {table.name_of(same[0][1])}"
        for same in rows_of.values()
        for role, row in same
        if same[0][0] == "training" != role
    ]
