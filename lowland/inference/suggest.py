"""`lowland suggest`: the images to label first or next, as a manifest whose labels are to be filled in."""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.split import with_labels
from lowland.common.data.table import ImageTable, read_table
from lowland.common.evaluation.embedding import Embedding
from lowland.common.evaluation.what_to_label import choose
from lowland.common.models.backbones import build_model
from lowland.common.models.heads import find_head
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils import hardware
from lowland.common.utils.console import note, warn
from lowland.common.utils.errors import InputError
from lowland.common.utils.randomness import seeded
from lowland.domaingen.settings import DomainSettings
from lowland.formatting import for_csv
from lowland.inference.classifier import Classifier, load
from lowland.inference.own_data import require_only_locations, trainer_of
from lowland.recipes import Recipe, load_recipe, trusted_recipe
from lowland.recipes.keys import split_overrides
from lowland.recipes.naming import home_of


def suggest(name: str, overrides: list[str], count: int, trust_code: bool) -> None:
    folder, device, model = RunFolder(Path(name).expanduser()), hardware.best_device(), None
    if folder.path.is_dir():
        require_only_locations(split_overrides(overrides), "suggest", also=("seed",))
        model, home = load(folder.path, trust_code=trust_code).to(device), folder.path
        recipe = trusted_recipe(folder, "workers=auto", *overrides, trust_code=trust_code)
    else:
        recipe, home = load_recipe(name, *overrides), home_of(name)
    settings = recipe.settings.resolved(device)
    try:
        table = read_table(settings.data)
    except InputError:  # nothing may be labeled yet, or one class. Any other fault is raised again.
        table = read_table(settings.data, labeled=False)
    if model and (stored := folder.read_split()) and stored["fingerprint"] == table.fingerprint:
        split = trainer_of(recipe, folder, table).split
        labeled, pool, held_out = split.labeled, split.training, split.scored
    else:
        labeled, pool, held_out = _roles_of(recipe, table)

    free = pool[~np.isin(table.hashes[pool], table.hashes[np.concatenate([labeled, held_out])])]
    free = np.sort(free[np.unique(table.hashes[free], return_index=True)[1]])
    if len(free) < count:
        raise InputError(
            f"--count is {count:,}, but {len(free):,} images have no label. Lower it, or name more in data.unlabeled."
        )
    note(f"Choosing {count:,} of {len(free):,} images" + f", beside {len(labeled):,} labeled ones" * bool(len(labeled)))
    rows = np.concatenate([free, labeled])
    embedding = model._embedding() if model else _embedding_of(recipe, table, device)
    features = embedding.of(table, rows, int(settings.workers))
    probabilities = model._logits_of(features).softmax(1) if model else None
    entropies = None if probabilities is None else torch.special.entr(probabilities).sum(1)
    chosen = choose(features.to(device), torch.arange(len(rows)) >= len(free), count, settings.seed, entropies)

    further = {"domain": (table.domains, table.domain_names)} if isinstance(settings, DomainSettings) else {}
    further |= {settings.data.group: (table.groups, table.group_names)} if settings.data.group else {}
    paths = [_file_of(table, row, home / "suggested") for row in rows[chosen]]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "predicted", "confidence", *map(for_csv, further)])
    for path, place in zip(paths, chosen, strict=True):
        guess = _guess(model, probabilities[place]) if model and probabilities is not None else ["", ""]
        known = [for_csv([*names, ""][numbers[rows[place]]]) for numbers, names in further.values()]
        writer.writerow([path, "", *guess, *known])


def _roles_of(recipe: Recipe, table: ImageTable) -> tuple[Rows, Rows, Rows]:
    """The labeled rows, the pool, and the held-out rows. Where every image has a label, all count as having none."""
    held = recipe.settings.data.test_domains if isinstance(recipe.settings, DomainSettings) else []
    in_test_domain = np.flatnonzero(np.isin(np.array([*table.domain_names, ""])[table.domains], held))
    pool = np.setdiff1d(table.rows("train", "unlabeled"), in_test_domain)
    labeled = with_labels(table, pool)
    if len(labeled) == len(pool):
        warn("Every training image has a label, or lies in a folder that looks like one. Choosing as if none had.")
        labeled = labeled[:0]
    return labeled, pool, table.rows("val", "test")


def _embedding_of(recipe: Recipe, table: ImageTable, device: torch.device) -> Embedding:
    """The one that training will use, so that it finds the features in the cache."""
    wanted = recipe.settings.model
    if wanted.start_from:
        return load(wanted.start_from, trust_code=wanted.is_user_code).to(device)._embedding()
    if not (wanted.pretrained or wanted.is_user_code):
        raise InputError(f"'{wanted.name}' is untrained, and tells no images apart. Use ssl/dinov2, or a finished run.")
    with seeded(0):
        model, preprocessing = build_model(wanted, 2, table.channels, recipe.settings.data.size, linear_head=True)
    return Embedding(model.to(device), find_head(model, preprocessing.shape, "suggest"), preprocessing)


def _guess(model: Classifier, probabilities: Tensor) -> list[str]:
    return [for_csv(model.classes[int(probabilities.argmax())]), f"{probabilities.max():.6f}"]


def _file_of(table: ImageTable, row: int, folder: Path) -> str:
    """An absolute path, so that the manifest can lie anywhere. An image that is no file is written to `folder`."""
    if (path := Path(table.images.name(row))).is_absolute() and path.is_file():
        return str(path)
    path = (folder / f"{row}-{table.hashes[row] % 16**8:08x}.png").resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        table.images.open(row).save(path)
    except OSError as error:
        raise InputError(f"Cannot write the chosen images to {folder}: {error.strerror}.") from error
    return str(path)
