"""`lowland soup`: model soups (Wortsman et al., arXiv 2203.05482) and DiWA (Rame et al., arXiv 2205.09739)."""

import time
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from lowland.common.data.split import Split
from lowland.common.data.table import read_table
from lowland.common.evaluation.scores import accuracy, balanced_accuracy, class_accuracy, mean_accuracy, of_role
from lowland.common.runs.result import Result, installed_versions
from lowland.common.runs.run_folder import RunFolder, folders_below_all
from lowland.common.runs.tracking import MetricsLogger
from lowland.common.training.provenance import provenance
from lowland.common.training.trainer import Trainer
from lowland.common.utils import hardware
from lowland.common.utils.console import note, warn
from lowland.common.utils.errors import InputError
from lowland.common.utils.passed import PYTHON
from lowland.common.utils.stored import read_json
from lowland.inference.classifier import Classifier, load
from lowland.inference.own_data import trainer_of
from lowland.inference.predictions import predictions_of
from lowland.recipes import stored_recipe, trusted_recipe
from lowland.recipes.keys import LABEL_KEYS

BATCHES_FOR_STATISTICS = 50
SHARED_KEYS = ("task", "model.name", "model.pretrained", "model.prompts", "model.start_from", "data.image_size")


def soup(folders: list[Path], out: Path, greedy: bool, trust_code: bool) -> Result:
    started, folder, device = time.monotonic(), RunFolder(out), hardware.best_device()
    runs = _finished_runs(folders)
    _require_one_start(runs)
    folder.require_free()
    if folder.config.exists() or folder.plan.exists():
        raise InputError(f"{out} holds a run already. Choose another folder with --out.")
    model = load(runs[0].path, trust_code=trust_code).to(device)
    recipe = trusted_recipe(runs[0], "calibrate=false", "workers=auto", trust_code=trust_code)
    recipe = replace(recipe, settings=recipe.settings.resolved(device))
    table = read_table(recipe.settings.data)
    trainer = recipe.trainer(table, _shared_split([trainer_of(recipe, run, table).split for run in runs], greedy))

    with folder.claimed():
        chosen = _greedy(model, runs, trainer) if greedy else runs
        _load_mean(model, chosen, trainer)
        scores = _confusions(model, trainer, "val", "test", "oracle")
        test, steps = of_role(scores, "test"), recipe.settings.steps
        about = {"runs": [str(run.path) for run in chosen], "varied": _varied_keys(runs)}
        folder.write_config(recipe.to_yaml())
        folder.write_split(trainer.split, trainer.describe_data() | provenance(trainer, folder) | {"soup": about})
        if recipe.settings.model.name.startswith(PYTHON):
            folder.write_pickle(runs[0].read_pickle())
        MetricsLogger(folder, {}).numbers(steps, {f"accuracy/{name}": accuracy(each) for name, each in scores.items()})
        result = Result(
            method=recipe.settings.method,
            accuracy=mean_accuracy(test),
            balanced_accuracy=balanced_accuracy(test, table.classes),
            class_accuracy=class_accuracy(test, table.classes),
            val_accuracy=mean_accuracy(of_role(scores, "val")),
            selection="greedy soup" if greedy else "soup",
            step=steps,
            seconds=time.monotonic() - started + sum(run.read_result().seconds for run in runs),
            seconds_per_step=0.0,
            versions=installed_versions(),
            hardware=hardware.describe(device),
            processes=1,
            adapted_to=trainer.targets,
        )
        folder.finish(runs[0].read_model()._replace(weights=model._model.state_dict()), result, None)
    note(f"Averaged {len(chosen)} of {len(runs)} runs into {out}")
    return folder.read_result()


def _finished_runs(folders: list[Path]) -> list[RunFolder]:
    found = map(RunFolder, folders_below_all(folders))
    runs = [run for run in found if run.config.exists() and "soup" not in (run.read_split() or {})]
    finished = [run for run in runs if run.result.exists()]
    if len(finished) < 2:
        raise InputError(
            f"A soup needs at least 2 finished runs, but {', '.join(map(str, folders))} has {len(finished)}."
        )
    if len(finished) < len(runs):
        warn(f"Leaving out the unfinished runs: {len(runs) - len(finished)} of {len(runs)}.")
    return finished


def _require_one_start(runs: list[RunFolder]) -> None:
    """Weights that never were alike average to noise."""

    def shared(run: RunFolder) -> dict[str, Any]:
        recipe = stored_recipe(run)
        protocol, model = recipe.protocol(), recipe.settings.model
        keys = {key: protocol.get(key) for key in (*SHARED_KEYS, *LABEL_KEYS, "data.test_domain", "data.adapt")}
        if not (model.pretrained or model.start_from or model.name.startswith(PYTHON)) or model.prompts:
            keys["seed, and so in their first weights (vary other keys)"] = protocol["seed"]
        return {"their data": read_json(run.split)["fingerprint"]} | keys

    first = shared(runs[0])
    for run in runs[1:]:
        own = shared(run)
        if key := next((key for key in first if own[key] != first[key]), None):
            raise InputError(
                f"A soup's runs share their start, data, labels and held-out domain, but {runs[0].path} and {run.path} "
                f"differ in {key}: {first[key]} and {own[key]}. Name runs that agree."
            )
    settings = [stored_recipe(run).settings for run in runs]
    if len({each.seed for each in settings}) > 1 and not all(each.model.fit_head for each in settings):
        warn("These runs started from different random heads, which average badly. Use model.fit_head, or one seed.")


def _shared_split(splits: list[Split], greedy: bool) -> Split:
    """The soup has trained on what any of its runs has."""
    labeled, unlabeled, training = (
        reduce(np.union1d, (getattr(split, role) for split in splits)) for role in ("labeled", "unlabeled", "training")
    )
    first, remedy = splits[0], "Give them one data.split_seed, data.val and data.test."
    if count := np.isin(first.test, training).sum():
        raise InputError(f"Some of these runs trained on {count:,} test images of another. {remedy}")
    one_validation = all(np.array_equal(split.val, first.val) for split in splits)
    if greedy and not (one_validation and len(first.val)):
        raise InputError(f"--greedy needs validation images that all the runs share. {remedy}")
    return replace(first, labeled=labeled, unlabeled=unlabeled, val=first.val if one_validation else first.val[:0])


def _greedy(model: Classifier, runs: list[RunFolder], trainer: Trainer) -> list[RunFolder]:
    """From the best run down, each joins unless it lowers the validation accuracy."""
    chosen: list[RunFolder] = []
    best = 0.0
    for run in sorted(runs, key=lambda run: -(run.read_result().val_accuracy or 0)):
        _load_mean(model, [*chosen, run], trainer)
        score = mean_accuracy(list(_confusions(model, trainer, "val").values())) or 0
        note(f"{'With' if score >= best else 'Left out'} {run.path}: validation accuracy {score:.2%}")
        if score >= best:
            chosen, best = [*chosen, run], score
    return chosen


def _load_mean(model: Classifier, runs: list[RunFolder], trainer: Trainer) -> None:
    own, first, varies = model._model.state_dict(), runs[0].read_model().weights, set()
    sums = {name: torch.zeros_like(tensor, dtype=torch.float64, device="cpu") for name, tensor in own.items()}
    for run in runs:
        weights = run.read_model().weights
        for name in sums | weights:
            if name not in sums or name not in weights or sums[name].shape != weights[name].shape:
                raise InputError(f"The model of {run.path} differs from the others at '{name}'. Leave it out.")
            sums[name] += weights[name]
            varies |= set() if torch.equal(weights[name], first[name]) else {name}
    model._model.load_state_dict({name: (total / len(runs)).to(own[name].dtype) for name, total in sums.items()})
    layers = model._model.named_modules()
    if live := [each for name, each in layers if isinstance(each, _BatchNorm) and f"{name}.running_mean" in varies]:
        _measure_statistics(model, live, trainer)


@torch.no_grad()
def _measure_statistics(model: Classifier, layers: list[_BatchNorm], trainer: Trainer) -> None:
    """A mean of the runs' BatchNorm statistics does not fit the mean of their weights."""
    for layer in layers:
        layer.reset_running_stats()
        layer.train().momentum = None
    batches, workers = trainer.batches(model._preprocessing), int(trainer.settings.workers)
    for batch in batches.load(range(BATCHES_FOR_STATISTICS), hardware.best_device(), workers):
        model._model(torch.cat(batch.labeled + batch.weak))
    model.eval()


def _confusions(model: Classifier, trainer: Trainer, *roles: str) -> dict[str, Tensor]:
    sets = {name: rows for name, rows in trainer.scored_sets().items() if name.split("/")[0] in roles}
    return predictions_of(model, trainer.table, sets, int(trainer.settings.workers)).confusions() if sets else {}


def _varied_keys(runs: list[RunFolder]) -> dict[str, str]:
    """The values of each, which tell this soup's row in a report from another's."""
    protocols = [stored_recipe(run).protocol() for run in runs]
    drawn = {key for run in runs if run.plan.exists() for key in read_json(run.plan)["drawn"]}
    values = {key: sorted({str(protocol.get(key)) for protocol in protocols}) for key in protocols[0]}
    varied = {key: "drawn" if key in drawn else ",".join(own) for key, own in values.items() if len(own) > 1}
    return {key: text for key, text in varied.items() if key != "seed"} | {"runs": str(len(runs))}
