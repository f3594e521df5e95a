"""Spells out the runs of a sweep, with DomainBed's random search, and finds their faults before the first starts."""

import math
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch

from lowland.common.part import LatePart
from lowland.common.settings import Range
from lowland.data.reading import read_table
from lowland.data.table import ImageTable
from lowland.domaingen.protocol import domains_of
from lowland.run.experiment import Experiment, Recipe
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import build_recipe, changed, find_recipe, read_keys, require_used
from lowland.run.recipes.keys import keys_with, leaves, parse_value, split_overrides
from lowland.run.recipes.naming import run_path
from lowland.run.stages.backbone import first_backbone
from lowland.run.stages.provenance import draw_split
from lowland.run.stages.settle import require_workable, warn_of_doubts
from lowland.run.stages.train import trial_step
from lowland.run.training import continuing, require_same_inputs
from lowland.utils.messages import InputError
from lowland.utils.randomness import seed_for
from lowland.utils.settings import Role
from lowland.utils.yaml_text import flatten, merge

MOST_RUNS = 50_000
STEPS_OF_THE_RANGES = 5001  # a shorter run gets the same share of itself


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
        return draw_split(self.recipe, self.table)


def plan(
    name: str, overrides: list[str], out: Path, seeds: int, draws: int, cross_domain: bool, folds: int | None = None
) -> list[Job]:
    """Lists the runs seed by seed, so that a sweep that is stopped early still has whole tables."""
    if folds and cross_domain:
        raise InputError("--folds tests on folds, and --cross-domain on held-out domains. Drop one of them.")
    overrides = [*overrides, f"data.folds={folds}"] if folds else overrides
    listed = {key: _alternatives(text) for key, text in split_overrides(overrides).items()}
    varied = [key for key, texts in listed.items() if len(texts) > 1]
    no_result = set(keys_with(Role.COMPUTE, Role.LOGGING)) - {"micro_batch"}  # which BatchNorm feels
    if idle := [key for key in varied if key in no_result]:
        raise InputError(f"{idle[0]} changes no result, so there is nothing to compare. Give it one value.")
    if "seed" in varied and seeds > 1:
        raise InputError("Both seed=A,B and --seeds give several seeds. Use one of them.")
    if folds and "data.test" in listed:
        raise InputError("Both --folds and data.test say what to test on. Drop one of them.")
    _require_few(math.prod(map(len, listed.values())) * seeds * draws * (folds or 1))
    content = read_keys(find_recipe(name))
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
    if not recipe.settings.has_domains:
        if cross_domain:
            raise InputError("--cross-domain is for domaingen recipes. Drop it.")
        yield []
        return
    domains, named = domains_of(table), recipe.settings.data.test_domains
    yield from [named] if named else ([domain] for domain in domains)
    if cross_domain:
        yield from (list(pair) for pair in combinations(domains, 2) if not named or np.isin(pair, named).any())


def draw_settings(recipe: Recipe, draw: int, pinned: Container[str]) -> dict[str, Any]:
    """Draw 0 is the recipe itself. Within a trial, all methods and domains get the same value for a key."""
    if draw == 0:
        return {}
    values = flatten(recipe.sections())
    fields = dict(leaves(type(recipe.settings)))
    for name, part in recipe.parts.items():
        fields.update(leaves(type(part), f"{name}."))
    if recipe.settings.model.is_user_code:
        del fields["model.dropout"]
    ranges = {key: rule for key, field in fields.items() for rule in field.metadata if isinstance(rule, Range)}
    ranges |= {key: rule for key, rule in recipe.settings.search_ranges().items() if key in fields}
    drawn = {
        key: rule.draw(Random(seed_for(recipe.settings.seed, draw, key)), values[key])
        for key, rule in ranges.items()
        if key not in pinned
    }
    for name, part in recipe.parts.items():
        if isinstance(part, LatePart) and (key := f"{name}.from_step") in drawn:
            steps = recipe.settings.steps
            drawn[key] = min(int(drawn[key] * min(1, steps / STEPS_OF_THE_RANGES)), steps - 1)
    if {"iam", "iam-s"} <= recipe.parts.keys() - recipe.settings.parts.keys():  # they share one δ
        rho = drawn["iam.rho"] if {"iam.rho", "iam-s.rho"} <= drawn.keys() else values["iam.rho"]
        drawn |= {"iam.rho": rho, "iam-s.rho": rho}
    return drawn
