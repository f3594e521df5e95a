"""Spells out the runs of a sweep, with DomainBed's random search, and finds their faults before the first starts."""

import math
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch

from lowland.common.part import LatePart
from lowland.common.settings import Between, OneOf, Range
from lowland.data.reading import read_table
from lowland.data.table import ImageTable
from lowland.domaingen.protocol import domains_of
from lowland.run.experiment import Experiment, Recipe
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import build_recipe, changed, find_recipe, read_keys, require_used
from lowland.run.recipes.keys import keys_with, leaves, parse_overrides, split_overrides
from lowland.run.recipes.naming import run_path
from lowland.run.registry import PARTS
from lowland.run.stages.backbone import first_backbone
from lowland.run.stages.provenance import draw_split
from lowland.run.stages.settle import require_workable, warn_of_doubts
from lowland.run.stages.train import trial_step
from lowland.run.training import continuing, require_same_inputs
from lowland.utils.messages import InputError, suggest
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

    @cached_property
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
    contents = [merge(content, parse_overrides(f"{key}={text}" for key, text in cell.items())) for cell in cells]
    recipes = list(map(build_recipe, contents))
    require_used(list(listed), recipes)

    tables: dict[tuple[Any, ...], ImageTable] = {}
    jobs: dict[Path, Job] = {}
    rows, by_test = list(zip(cells, contents, recipes, strict=True)), dict[str, Recipe]()
    for trial, draw, (texts, keys, recipe) in product(range(seeds), range(draws), rows):
        data_key = recipe.settings.data.what_is_read()
        if data_key not in tables:
            tables[data_key] = read_table(recipe.settings.data)
        seed = recipe.settings.seed + trial
        test_sets = _test_sets(recipe, tables[data_key], cross_domain, "data.fold" in listed)
        _require_few(len(cells) * seeds * draws * len(test_sets))
        for tested in test_sets:
            if (place := repr((texts, seed, tested))) not in by_test:  # all draws share it
                by_test[place] = build_recipe(merge(keys, {"seed": seed} | tested))
            cell = by_test[place]
            path = out / run_path(cell, texts, varied, draw)
            job = Job(RunFolder(path), cell, draw, draw_settings(cell, draw, pinned=listed), tables[data_key])
            jobs.setdefault(path, job)  # `method=erm,sam sam.rho=A,B` has only one erm
    return list(jobs.values())


def check(jobs: list[Job], nproc: int) -> list[dict[str, Any]]:
    """Raises one error for all that is wrong. Otherwise gives each job's description of its data."""
    faults: dict[str, None] = {}
    built, descriptions, splits = set(), [], dict[str, tuple[Experiment, dict[str, Any]]]()
    for job in jobs:
        try:
            # The draws of a cell share its split, unless they change its data.
            of_data = repr((id(job.cell), [each for each in job.drawn.items() if each[0].startswith("data.")]))
            if of_data not in splits:
                splits[of_data] = (first := job.experiment()), first.describe_data()
                require_workable(first, nproc)
                warn_of_doubts(first)
            first, description = splits[of_data]
            experiment, settings = replace(first, recipe=job.recipe), job.cell.settings
            if job.draw and not len(experiment.split.val):
                raise InputError("--search selects among its draws on validation images. Set data.val.")
            job.recipe.require_divisible(nproc)
            settled = changed(job.recipe, continuing(job.recipe, job.folder))
            require_same_inputs(settled, job.folder, job.table)
            shapes = [value for part in job.cell.parts.values() for _, value in part if not isinstance(value, float)]
            data = settings.data.model_dump(include={"source", "image_size", "augment", "views", "strong"})
            shapes += [value for value in job.drawn.values() if isinstance(value, str)]
            build = repr((settings.method, settings.parts, shapes, settings.model, data))
            if build not in built:
                built.add(build)
                (trial_step if settings.steps else first_backbone)(experiment, torch.device("cpu"))
            descriptions.append(description)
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
    ranges |= (own := _own_ranges(recipe, values))
    drawn = {
        key: rule.draw(Random(seed_for(recipe.settings.seed, draw, key)), values[key])
        for key, rule in ranges.items()
        if key not in pinned
    }
    for name, part in recipe.parts.items():
        if isinstance(part, LatePart) and (key := f"{name}.from_step") in drawn and key not in own:
            steps = recipe.settings.steps
            drawn[key] = min(int(drawn[key] * min(1, steps / STEPS_OF_THE_RANGES)), steps - 1)
    if {"iam", "iam-s"} <= recipe.parts.keys() - recipe.settings.parts.keys():  # they share one δ
        rho = drawn["iam.rho"] if {"iam.rho", "iam-s.rho"} <= drawn.keys() else values["iam.rho"]
        drawn |= {"iam.rho": rho, "iam-s.rho": rho}
    return drawn


def _own_ranges(recipe: Recipe, values: dict[str, Any]) -> dict[str, Range]:
    """Reads the recipe's `search`. It may have keys of parts that this method lacks."""
    ranges: dict[str, Range] = {}
    for key, listed in flatten(recipe.settings.search).items():
        if key not in values:
            if key.split(".")[0] in PARTS.keys() - recipe.parts.keys():
                continue
            raise InputError(f"search has the unknown key '{key}'. {suggest(key, values)}")
        if key in ("seed", "method", "task", *keys_with(Role.LOCATION, Role.LABELS, Role.SPLIT)):
            raise InputError(f"{key} changes what is compared, so no search may pick it. List its values as {key}=A,B.")
        if listed is None:
            ranges[key] = OneOf((values[key],))
        elif not (isinstance(listed, list) and listed):
            raise InputError(f"search.{key} must be [LOW, HIGH], a list of choices, or null, but is {listed!r}.")
        elif len(listed) == 2 and all(isinstance(each, int | float) and not isinstance(each, bool) for each in listed):
            ranges[key] = Between(*sorted(listed))
        else:
            ranges[key] = OneOf(tuple(listed))
    return ranges
