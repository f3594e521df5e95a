"""`lowland suggest`: the images to label first or next, as a manifest whose labels are to be filled in."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lowland.commands.inference.classifier import load_on
from lowland.commands.inference.predictions import ON_THIS_MACHINE, experiment_of, require_only_locations, with_images
from lowland.data.images import Rows
from lowland.data.reading import read_table
from lowland.data.sources.base import Categories
from lowland.data.sources.names import SUGGESTION_COLUMNS
from lowland.data.split import MOST_UNLABELED, fair_sample, with_labels
from lowland.data.table import ImageTable, other_in
from lowland.heads.graph import Pool
from lowland.heads.what_to_label import most_useful
from lowland.models.backbone import Backbone
from lowland.models.embedding import embed
from lowland.run.experiment import Recipe, draw_experiment
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import load_recipe, stored_recipe
from lowland.run.recipes.keys import Override, parse_overrides
from lowland.run.recipes.naming import home_of
from lowland.run.stages.backbone import embedder, first_backbone
from lowland.run.stages.head import embed_images, fit_head
from lowland.utils import hardware
from lowland.utils.distributed import SINGLE_PROCESS
from lowland.utils.files import expanded
from lowland.utils.formatting import csv_row, for_csv
from lowland.utils.messages import InputError, note, warn
from lowland.utils.user_code import PYTHON

if TYPE_CHECKING:
    import pandas as pd


def suggest(
    run: str | PathLike[str], *overrides: Override, count: int = 20, trust_code: bool = False
) -> "pd.DataFrame":
    """Returns the images to label next, as `lowland suggest` prints them. `run` may also be a recipe.

    Fill in the column `label`, and pass the DataFrame to `train` as `labeled`.
    """
    import pandas as pd  # the command does without it

    if count < 1:
        raise InputError(f"The count must be at least 1, but is {count}.")
    return pd.DataFrame(_columns(str(run), overrides, count, trust_code))


def show(recipe: str, overrides: list[str], count: int, trust_code: bool) -> None:
    columns = _columns(recipe, overrides, count, trust_code)
    print(csv_row(map(for_csv, columns)))
    for row in zip(*columns.values(), strict=True):
        print(csv_row(f"{cell:.6f}" if isinstance(cell, float) else for_csv(cell or "") for cell in row))


def _columns(recipe: str, overrides: Sequence[Override], count: int, trust_code: bool) -> dict[str, list[Any]]:
    """Returns the manifest, by column."""
    folder = RunFolder(expanded(recipe))
    if folder.path.is_dir():
        require_only_locations(parse_overrides(overrides), "suggest", also=("seed",))
        folder.require_model()
        loaded, home = stored_recipe(folder, *ON_THIS_MACHINE, *overrides), folder.path
    else:
        loaded, home = load_recipe(recipe, *overrides), home_of(recipe)
    settings, device = loaded.settings, hardware.best_device(loaded.settings.device)
    model = load_on(device, folder, trust_code) if folder.path.is_dir() else None
    table = _table_of(loaded, folder, moved=any(key.startswith("data.") for key in parse_overrides(overrides)))
    if model and (folder.read_split() or {}).get("fingerprint") == table.fingerprint:
        split = experiment_of(loaded, folder).split
        labeled, pool, scored = split.labeled, split.training, split.scored
    else:
        labeled, pool, scored = _roles_of(loaded, table)

    offered = table.rows("train") if table.suggested else labeled  # an earlier suggestion with no label was skipped
    free = pool[~np.isin(table.likeness[pool], table.likeness[np.concatenate([labeled, scored, offered])])]
    free = np.sort(free[np.unique(table.likeness[free], return_index=True)[1]])
    if len(free) < count:
        raise InputError(
            f"--count is {count:,}, but {len(free):,} images have no label. Lower it, or name more in data.unlabeled."
        )
    beside = f", beside {len(labeled):,} labeled ones" if len(labeled) else ""
    sample = fair_sample(table, free, max(MOST_UNLABELED, count))
    among = f"a sample of {len(sample):,} of the " if len(sample) < len(free) else ""
    note(f"Choosing {count:,} of {among}{len(free):,} images{beside}")
    rows = np.concatenate([sample, labeled])
    backbone, classes = (model.backbone, model.classes) if model else _backbone_and_classes(loaded, table, device)
    features = embed(backbone, table, rows, settings.workers_on(device))[rows]
    probabilities = backbone.linear(features).detach().softmax(1).cpu() if classes else None
    is_labeled = torch.arange(len(rows)) >= len(sample)
    if probabilities is not None and (other := other_in(classes)) is not None:
        kept = _of_the_classes(probabilities, other, is_labeled, count)
        rows, features, probabilities, is_labeled = rows[kept], features[kept], probabilities[kept], is_labeled[kept]
    order = np.random.default_rng(settings.seed).permutation(len(rows))  # of many, the seed says which are candidates
    points = Pool.of(features, len(classes) or max(2, (count + len(labeled)) // 4)).points[order]
    shuffled = None if probabilities is None else probabilities[order]
    chosen = order[most_useful(points, is_labeled.numpy()[order], count, shuffled)]

    picked, blank = rows[chosen], [None] * count
    guesses: tuple[list[Any], list[Any]] = blank, blank
    if probabilities is not None:
        confidences, labels = probabilities[chosen].max(1)
        guesses = [classes[label] for label in labels.tolist()], confidences.tolist()
    columns: dict[str, list[Any]] = {
        "path": [_file_of(table, row, home / "suggested") for row in picked],
        "label": blank,
    }
    columns |= zip(SUGGESTION_COLUMNS, guesses, strict=True)
    if settings.has_domains:
        columns["domain"] = Categories(table.domains[picked], table.domain_names).texts()
    if settings.data.group not in (None, "auto"):
        columns[str(settings.data.group)] = Categories(table.groups[picked], table.group_names).texts()
    return columns


def _table_of(recipe: Recipe, folder: RunFolder, moved: bool) -> ImageTable:
    """Returns the images to choose among. Of images that were passed in Python, a run can find only the files."""
    data = recipe.settings.data
    if not moved and any(place.startswith(PYTHON) for place in (data.source, *data.unlabeled_sources)):
        stored = experiment_of(recipe, folder)
        return with_images(stored, stored.split.training).table
    places = [place for place in data.unlabeled_sources if not place.startswith(PYTHON)]
    data = data.model_copy(update={"unlabeled": places or None})
    try:
        return read_table(data)
    except InputError:  # nothing may be labeled yet, or one class. Any other fault is raised again.
        return read_table(data, labeled=False)


def _of_the_classes(probabilities: Tensor, other: int, is_labeled: Tensor, count: int) -> Rows:
    """Returns the places of all images but the unlabeled ones that the model takes for `other`.

    The `count` unlabeled images that are least likely to be `other` always stay.
    """
    kept = (probabilities.argmax(1) != other) | is_labeled
    kept[probabilities[:, other].masked_fill(is_labeled, torch.inf).argsort(stable=True)[:count]] = True
    return np.flatnonzero(kept.numpy())


def _roles_of(recipe: Recipe, table: ImageTable) -> tuple[Rows, Rows, Rows]:
    """Returns the labeled rows, the pool and the scored rows. If the whole pool is labeled, no row counts so."""
    held = recipe.settings.data.test_domains
    in_test_domain = np.flatnonzero(np.isin(np.array([*table.domain_names, ""])[table.domains], held))
    pool = np.setdiff1d(table.rows("train", "unlabeled"), in_test_domain)
    labeled = with_labels(table, pool)
    if len(labeled) == len(pool):
        warn("Every training image has a label, or lies in a folder that looks like one. Choosing as if none had.")
        labeled = labeled[:0]
    return labeled, pool, table.rows("val", "test")


def _backbone_and_classes(recipe: Recipe, table: ImageTable, device: torch.device) -> tuple[Backbone, list[str]]:
    """Returns a recipe's backbone and its head's classes. Only a model that reads `data.classes` gets a fitted head."""
    settings = recipe.settings
    if not (settings.data.classes and settings.model.reads_names):
        if (model := recipe.settings.model).starts_random:
            raise InputError(f"'{model.name}' is untrained, and tells no images apart. Use ssl/dinov2, or a run.")
        return embedder(recipe, table.channels), []
    experiment = draw_experiment(recipe, table).with_settings(workers=settings.workers_on(device))
    backbone = first_backbone(experiment, device)
    features = embed_images(experiment, backbone, SINGLE_PROCESS)
    return backbone, fit_head(experiment, backbone, features, SINGLE_PROCESS)[0].table.classes


def _file_of(table: ImageTable, row: int, folder: Path) -> str:
    """Returns the absolute path of a row's image. An image that is no file is first written to `folder`."""
    if (path := Path(table.images.name(row))).is_absolute() and path.is_file():
        return str(path)
    path = (folder / f"{row}-{table.hashes[row] % 16**8:08x}.png").resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        table.images.open(row).save(path)
    except OSError as error:
        raise InputError(f"Cannot write the chosen images to {folder}: {error.strerror}.") from error
    return str(path)
