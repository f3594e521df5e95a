"""Spells out the runs of a sweep, and finds their faults before the first one starts."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowland.common.data.reading import read_table
from lowland.common.data.table import ImageTable
from lowland.common.experiment import Experiment
from lowland.common.recipe import Recipe
from lowland.common.runs import migrate
from lowland.common.runs.run_folder import RunFolder
from lowland.common.settings import Role
from lowland.common.stages.backbone import first_backbone
from lowland.common.stages.provenance import draw_unseen
from lowland.common.stages.settle import require_workable, warn_of_doubts
from lowland.common.stages.train import trial_step
from lowland.common.utils.errors import InputError
from lowland.common.utils.sections import merge
from lowland.domaingen.protocol import domains_of
from lowland.domaingen.settings import DomainSettings
from lowland.recipes import build_recipe, changed, files, require_used
from lowland.recipes.keys import keys_with, parse_value, split_overrides
from lowland.recipes.naming import run_path
from lowland.sweep.search import draw_settings
from lowland.training import continuing, require_same_inputs

MOST_RUNS = 50_000


@dataclass(frozen=True)
class Job:
    folder: RunFolder
    cell: Recipe
    """The recipe before the search changes it, which is what a report groups by."""
    draw: int
    drawn: dict[str, Any]
    table: ImageTable

    @property
    def recipe(self) -> Recipe:
        return changed(self.cell, self.drawn)

    def experiment(self) -> Experiment:
        return draw_unseen(self.recipe, self.table)


def plan(
    name: str, overrides: list[str], out: Path, seeds: int, draws: int, cross_domain: bool, folds: int | None = None
) -> list[Job]:
    """Lists the runs seed by seed, so that a sweep that is stopped early still has whole tables."""
    if folds and cross_domain:
        raise InputError("--folds tests on folds, and --cross-domain on held-out domains. Drop one of them.")
    overrides = [*overrides, f"data.folds={folds}"] if folds else overrides
    given = migrate.without_retired_keys(split_overrides(overrides))
    listed = {key: _alternatives(text) for key, text in given.items()}
    varied = [key for key, texts in listed.items() if len(texts) > 1]
    no_result = set(keys_with(Role.COMPUTE, Role.LOGGING)) - {"micro_batch"}  # which BatchNorm feels
    if idle := [key for key in varied if key in no_result]:
        raise InputError(f"{idle[0]} changes no result, so there is nothing to compare. Give it one value.")
    if "seed" in varied and seeds > 1:
        raise InputError("Both seed=A,B and --seeds give several seeds. Use one of them.")
    if folds and "data.test" in listed:
        raise InputError("Both --folds and data.test say what to test on. Drop one of them.")
    _require_few(math.prod(map(len, listed.values())) * seeds * draws * (folds or 1))
    content = files.read(files.find(name))
    cells = [dict(zip(listed, texts, strict=True)) for texts in product(*listed.values())]
    recipes = [build_recipe(merge(content, {k: parse_value(k, text) for k, text in cell.items()})) for cell in cells]
    require_used(list(listed), recipes)

    tables: dict[tuple[Any, ...], ImageTable] = {}
    jobs: dict[Path, Job] = {}
    for trial, draw, (texts, recipe) in product(range(seeds), range(draws), zip(cells, recipes, strict=True)):
        data_key = recipe.settings.data.what_is_read()
        if data_key not in tables:
            tables[data_key] = read_table(recipe.settings.data)
        seed = recipe.settings.seed + trial
        test_sets = _test_sets(recipe, tables[data_key], cross_domain, "data.fold" in listed)
        _require_few(len(cells) * seeds * draws * len(test_sets))
        for tested in test_sets:
            cell = changed(recipe, {"seed": seed} | tested)
            path = out / run_path(cell, texts, varied, draw)
            job = Job(RunFolder(path), cell, draw, draw_settings(cell, draw, pinned=listed), tables[data_key])
            jobs.setdefault(path, job)  # `method=erm,sam sam.rho=A,B` has only one erm
    return list(jobs.values())


def check(jobs: list[Job], nproc: int) -> list[dict[str, Any]]:
    """Raises one error for all that is wrong. Otherwise gives each job's description of its data."""
    faults: dict[str, None] = {}
    built, descriptions = set(), []
    for job in jobs:
        try:
            experiment, settings = job.experiment(), job.cell.settings
            if job.draw and not len(experiment.split.val):
                raise InputError("--search selects among its draws on validation images. Set data.val.")
            job.recipe.require_divisible(nproc)
            settled = changed(job.recipe, continuing(job.recipe, job.folder))
            require_same_inputs(settled, job.folder, job.table)
            require_workable(experiment, nproc)
            warn_of_doubts(experiment)
            shapes = [value for part in job.cell.parts.values() for _, value in part if not isinstance(value, float)]
            data = settings.data.model_dump(include={"source", "image_size", "augment", "views", "strong"})
            build = repr((settings.method, settings.parts, shapes, settings.model, data))
            if build not in built:
                built.add(build)
                (trial_step if settings.steps else first_backbone)(experiment, torch.device("cpu"))
            descriptions.append(experiment.describe_data())
        except InputError as error:
            faults[str(error)] = None
    if faults:
        raise InputError("\n".join(list(faults)[:10]))
    return descriptions


def _require_few(runs: int) -> None:
    if runs > MOST_RUNS:
        raise InputError(
            f"This sweep has {runs:,} runs or more, and the limit is {MOST_RUNS:,}. "
            "List fewer values, or draw some at random with --search."
        )


def _alternatives(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    words, depth = [""], 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", text):
        depth += (token in "[{") - (token in "]}")
        if token == "," and depth == 0:
            words.append("")
        else:
            words[-1] += token
    if len(words) > 1 and not all(word.strip() for word in words):
        raise InputError(f"The list '{text}' has an empty value. Write A,B with no spaces, and null for none.")
    return [word.strip() for word in words]


def _test_sets(recipe: Recipe, table: ImageTable, cross_domain: bool, one_fold: bool) -> list[dict[str, Any]]:
    """The keys that make a run test on each fold, or on each held-out domain."""
    if folds := recipe.settings.data.folds:
        return [{}] if one_fold else [{"data.fold": fold} for fold in range(folds)]
    sets = _held_out_sets(recipe, table, cross_domain)
    return [{"data.test_domain": names[0] if len(names) == 1 else names} if names else {} for names in sets]


def _held_out_sets(recipe: Recipe, table: ImageTable, cross_domain: bool) -> Iterator[list[str]]:
    if not isinstance(recipe.settings, DomainSettings):
        if cross_domain:
            raise InputError("--cross-domain is for domaingen recipes. Drop it.")
        yield []
        return
    domains, named = domains_of(table), recipe.settings.data.test_domains
    yield from [named] if named else ([domain] for domain in domains)
    if cross_domain:
        yield from (list(pair) for pair in combinations(domains, 2) if not named or np.isin(pair, named).any())
