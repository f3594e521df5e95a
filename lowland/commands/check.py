"""`lowland check`: what a recipe's data holds, and what is wrong with it, without training."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from rich.table import Column, Table

from lowland.common.data.batches import Batch
from lowland.data.images import Rows
from lowland.data.origins import conflicting_copies, related_left_out
from lowland.data.reading import left_out, read_table
from lowland.data.sources.listing import Account
from lowland.data.split import with_labels, without
from lowland.data.table import SPLITS, ImageTable
from lowland.run.experiment import Experiment
from lowland.run.folder.tracking import MOST_DOMAINS, ROW
from lowland.run.recipes import load_recipe
from lowland.run.recipes.naming import home_of
from lowland.run.stages.provenance import draw_split
from lowland.run.stages.settle import require_workable, warn_of_doubts
from lowland.run.stages.train import trial_step
from lowland.utils.hardware import best_device
from lowland.utils.messages import InputError, stdout, warn

MOST_COLUMNS = 12
LISTED = 20


def check(recipe: str, overrides: list[str]) -> None:
    loaded, picture = load_recipe(recipe, *overrides), home_of(recipe) / "samples.png"
    loaded.require_divisible(processes=1)
    loaded.require_no_objection()
    best_device(loaded.settings.device)  # which refuses one that is not there
    settings = loaded.settings
    table = read_table(settings.data.model_copy(update={"skip_unreadable": True}), account=(account := Account()))
    _print_list("Unreadable images", table.unreadable())
    for reason, paths in left_out(account, table).items():
        _print_list(f"Left out as {reason}", paths, LISTED)
    if table.domain_names:
        _print_counts("Labeled images in each domain", table, table.by_domain(with_labels(table, table.rows(*SPLITS))))

    experiment = draw_split(loaded, table)
    warn_of_doubts(experiment)
    split = experiment.split
    roles = {"labeled": split.labeled, "unlabeled": without(split.pool, split.labeled)}
    _print_counts("Images in each role", table, roles | {"validation": split.val, "test": split.test})
    firsts = [(row, table.origins[row]) for row in table.rows(*SPLITS) if table.origins[row] != row]
    for title, pairs in (
        ("Images that share an origin with another", firsts),
        ("Left out, since they share one with a held-out image", related_left_out(table, split)),
        ("Images that also have another label", conflicting_copies(table)),
    ):
        _print_list(title, [" and ".join(map(table.name_of, pair)) for pair in pairs], LISTED)

    if len(split.labeled):
        _save_samples(experiment, picture)
    else:
        require_workable(experiment, processes=1)
    if table.faults and not settings.data.skip_unreadable:
        raise InputError("Repair or remove the unreadable images, or leave them out with data.skip_unreadable=true.")


def _save_samples(experiment: Experiment, picture: Path) -> None:
    batch, domains = trial_step(experiment, torch.device("cpu"))[1][0], experiment.by_domain(experiment.split.labeled)
    try:
        picture.parent.mkdir(parents=True, exist_ok=True)
        save_view_sheet(batch, experiment.table.classes, list(domains), picture)
        stdout.print(f"Augmented samples: {picture}")
    except OSError as error:
        warn(f"Cannot save the augmented samples as {picture}: {error.strerror}.")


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


def save_view_sheet(batch: Batch, classes: list[str], domains: list[str], path: Path) -> None:
    """A row of labeled images for each domain, under their labels; then weak views above their strong ones."""
    rows = [(name or "labeled", views) for name, views in zip(domains, batch.labeled, strict=True)][:MOST_DOMAINS]
    rows += [(name, views[0]) for name, views in (("weak", batch.weak), ("strong", batch.strong)) if views]
    figure = Figure(figsize=(1.4 * ROW, 1.6 * len(rows)), layout="constrained")
    labels = [each.tolist() for each in batch.labels.split([len(view) for view in batch.labeled])][:MOST_DOMAINS]
    for (row, column), axes in np.ndenumerate(figure.subplots(len(rows), ROW, squeeze=False)):
        name, views = rows[row]
        axes.set(xticks=[], yticks=[], visible=column < len(views))
        axes.set_ylabel("" if column else name, parse_math=False)
        if column < len(views):
            axes.imshow(views[column].expand(-1, -1, 3).numpy())
            axes.set_title(classes[labels[row][column]] if row < len(labels) else "", size=9, parse_math=False)
    figure.savefig(path)
