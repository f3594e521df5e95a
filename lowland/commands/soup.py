"""`lowland soup`: model soups (Wortsman et al., arXiv 2203.05482) and DiWA (Rame et al., arXiv 2205.09739)."""

from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from lowland.commands.inference.classifier import load_on
from lowland.commands.inference.predictions import ON_THIS_MACHINE, experiment_of, predictions_of, with_images
from lowland.data.split import Split
from lowland.models.backbone import Backbone
from lowland.models.scoring import mean_accuracy
from lowland.run.experiment import Experiment
from lowland.run.folder.result import Result
from lowland.run.folder.run_folder import RunFolder
from lowland.run.folder.search import folders_below_all
from lowland.run.recipes import protocol_of, stored_recipe, trusted_recipe
from lowland.run.recipes.keys import keys_with
from lowland.run.stages.begin import Run, open_run
from lowland.run.stages.finish import calibrate, finish, score
from lowland.run.stages.head import embed_images
from lowland.run.stages.train import image_batches
from lowland.utils import hardware
from lowland.utils.distributed import SINGLE_PROCESS
from lowland.utils.messages import InputError, note, warn
from lowland.utils.settings import Role
from lowland.utils.user_code import PYTHON

BATCHES_FOR_STATISTICS = 50


def soup(folders: list[Path], out: Path, greedy: bool, device: str, trust_code: bool) -> Result:
    run, runs = Run(RunFolder(out), hardware.best_device(device)), _finished_runs(folders)
    _require_one_start(runs)
    run.folder.require_free()
    is_other_run = (begun_as := run.folder.read_split()) and "soup" not in begun_as
    if is_other_run or run.folder.result.exists() or run.folder.plan.exists() or run.folder.checkpoints.last.exists():
        raise InputError(f"{out} holds a run already. Choose another folder with --out.")
    run = replace(run, started=run.started - sum(each.read_result().seconds for each in runs))
    backbone = load_on(run.device, runs[0], trust_code).backbone
    recipe = trusted_recipe(runs[0], *ON_THIS_MACHINE, trust_code=trust_code)
    if backbone.settings.name.startswith(PYTHON):
        recipe = replace(recipe, passed={backbone.settings.name: runs[0].read_pickle()})
    experiments = [experiment_of(recipe, each) for each in runs]
    experiment = replace(experiments[0], split=_shared_split([each.split for each in experiments], greedy))
    experiment = with_images(experiment, experiment.split.rows)
    experiment = experiment.with_settings(workers=recipe.settings.workers_on(run.device))

    with run.folder.claimed():
        features = embed_images(experiment, backbone, SINGLE_PROCESS) if backbone.settings.frozen else None
        chosen = _greedy(backbone, runs, experiment) if greedy else runs
        _load_mean(backbone, chosen, experiment)
        about = {"runs": [str(each.path) for each in chosen], "varied": _varied_keys(runs)}
        with open_run(experiment, backbone, run, trunk=None, soup=about) as journal:
            outcome = score(experiment, backbone, features, run, journal)
            outcome = outcome._replace(selection="greedy soup" if greedy else "soup")
            calibration = calibrate(experiment, backbone, features, None, SINGLE_PROCESS)
            result = finish(experiment, backbone, outcome, None, calibration, run, journal)
    note(f"Averaged {len(chosen)} of {len(runs)} runs into {out}")
    return result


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
    """Refuses runs that began from other weights or data. Weights that never were alike average to noise."""

    def shared(run: RunFolder) -> dict[str, Any]:
        recipe = stored_recipe(run)
        protocol, model = protocol_of(recipe), recipe.settings.model
        keys = {key: protocol.get(key) for key in keys_with(Role.SOUP, Role.LABELS)}
        if not (model.pretrained or model.start_from or model.name.startswith(PYTHON)) or model.prompts:
            keys["seed, and so in their first weights (vary other keys)"] = protocol["seed"]
        about = run.read_split() or {}
        return {"their data": about.get("fingerprint"), "their classes": about.get("classes")} | keys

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
    """Returns the soup's split: it has trained on what any of its runs has."""
    labeled, pool, training = (
        reduce(np.union1d, (getattr(split, role) for split in splits)) for role in ("labeled", "pool", "training")
    )
    first, remedy = splits[0], "Give them one data.split_seed, data.val and data.test."
    if count := np.isin(first.test, training).sum():
        raise InputError(f"Some of these runs trained on {count:,} test images of another. {remedy}")
    one_validation = all(np.array_equal(split.val, first.val) for split in splits)
    if greedy and not (one_validation and len(first.val)):
        raise InputError(f"--greedy needs validation images that all the runs share. {remedy}")
    return replace(first, labeled=labeled, pool=pool, val=first.val if one_validation else first.val[:0])


def _greedy(backbone: Backbone, runs: list[RunFolder], experiment: Experiment) -> list[RunFolder]:
    """Goes from the best run down, and keeps each unless it lowers the validation accuracy."""
    chosen: list[RunFolder] = []
    best, sets, workers = 0.0, experiment.by_domain(experiment.split.val), int(experiment.settings.workers)
    for run in sorted(runs, key=lambda run: -(run.read_result().val_accuracy or 0)):
        _load_mean(backbone, [*chosen, run], experiment)
        accuracy = mean_accuracy(predictions_of(backbone, experiment.table, sets, workers).answers()) or 0
        note(f"{'With' if accuracy >= best else 'Left out'} {run.path}: validation accuracy {accuracy:.2%}")
        if accuracy >= best:
            chosen, best = [*chosen, run], accuracy
    return chosen


def _load_mean(backbone: Backbone, runs: list[RunFolder], experiment: Experiment) -> None:
    """Gives the backbone the mean of the runs' weights, as training left them."""
    own, first, varies = backbone.model.state_dict(), runs[0].read_model().weights, set()
    sums = {name: torch.zeros_like(tensor, dtype=torch.float64, device="cpu") for name, tensor in own.items()}
    for run in runs:
        weights, temperature = run.read_model().weights, run.read_temperature()
        for name in sums | weights:
            if name not in sums or name not in weights or sums[name].shape != weights[name].shape:
                raise InputError(f"The model of {run.path} differs from the others at '{name}'. Leave it out.")
            sums[name] += weights[name] * (temperature if name.startswith(f"{backbone.head}.") else 1)
            if not torch.equal(weights[name], first[name]):
                varies.add(name)
    backbone.model.load_state_dict({name: (total / len(runs)).to(own[name].dtype) for name, total in sums.items()})
    layers = backbone.model.named_modules()
    if live := [each for name, each in layers if isinstance(each, _BatchNorm) and f"{name}.running_mean" in varies]:
        _measure_statistics(backbone, live, experiment)


@torch.no_grad()
def _measure_statistics(backbone: Backbone, layers: list[_BatchNorm], experiment: Experiment) -> None:
    """Measures BatchNorm's statistics afresh, since a mean of the runs' does not fit the mean of their weights."""
    for layer in layers:
        layer.reset_running_stats()
        layer.train().momentum = None
    batches = image_batches(experiment, backbone, SINGLE_PROCESS)
    for batch in batches.load(range(BATCHES_FOR_STATISTICS), backbone.device, int(experiment.settings.workers)):
        backbone.model(torch.cat(batch.labeled + batch.weak))
    backbone.model.eval()


def _varied_keys(runs: list[RunFolder]) -> dict[str, str]:
    """Returns the values of the keys that vary, which tell this soup's row in a report from another's."""
    protocols = [protocol_of(stored_recipe(run)) for run in runs]
    drawn = {key for run in runs for key in (run.read_plan() or {}).get("drawn", {})}
    values = {key: sorted({str(protocol.get(key)) for protocol in protocols}) for key in protocols[0]}
    varied = {key: "drawn" if key in drawn else ",".join(own) for key, own in values.items() if len(own) > 1}
    return {key: text for key, text in varied.items() if key != "seed"} | {"runs": str(len(runs))}
