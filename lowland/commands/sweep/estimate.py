"""How long a sweep will take, from a few real steps of each method on this machine."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from lowland.commands.sweep.plan import Job
from lowland.common.capture import runner_of
from lowland.common.methods.sft import Sft
from lowland.data.images import Rows
from lowland.models.backbone import Backbone
from lowland.models.embedding import FeatureStore, PairStore, store_of
from lowland.models.scoring import EvalLoader, chunk_size, shared_outputs
from lowland.run.experiment import Experiment
from lowland.run.folder.result import read_metrics
from lowland.run.loop import Stopwatch
from lowland.run.recipes import protocol_of
from lowland.run.stages.backbone import first_backbone, frozen_refiner_backbone
from lowland.run.stages.head import rows_to_embed
from lowland.run.stages.train import frozen_refiner_rows, trial_step
from lowland.utils import hardware
from lowland.utils.distributed import SINGLE_PROCESS
from lowland.utils.messages import progress

TIMED_SECONDS, MOST_TIMED_STEPS = 2, 30
STEPS_TO_CAPTURE = 24  # after which the usual phases have their CUDA graphs


class Embedding(NamedTuple):
    store: FeatureStore | PairStore
    rows_of: Callable[[Experiment], Rows]
    seconds_per_image: float


class Rates(NamedTuple):
    """In seconds."""

    of_batch_image: float
    """A step, for each image of `batch_size`."""
    of_evaluation: float
    embeddings: list[Embedding]
    """Of the model and of a frozen refiner, where they embed any image."""


def estimate_seconds(jobs: list[Job]) -> float:
    """Estimates roughly: without compilation, `swad.every` and fitting, and as if time grew with the batch size."""
    rates, costs = dict[str, Rates](), dict[int, str]()
    embedded: dict[tuple[Path, ...], set[int]] = defaultdict(set)
    total = 0.0
    with progress("timing", len(jobs), "runs") as bar:
        for job in jobs:
            cost = costs.get(id(job.cell)) or costs.setdefault(id(job.cell), _what_sets_the_cost(job))
            if cost not in rates:
                rates[cost] = _time(job)
            rate, settings = rates[cost], job.recipe.settings
            left = settings.steps - max((line["step"] for line in read_metrics(job.folder.metrics)), default=0)
            evaluations = math.ceil(left / (settings.evaluate_every or settings.steps or 1))
            if settings.model.fit_head and settings.evaluate_every:
                evaluations += 1
            total += left * settings.batch_size * rate.of_batch_image + evaluations * rate.of_evaluation
            for store, rows_of, seconds in () if job.draw else rate.embeddings:
                unseen = set(job.table.hashes[rows_of(job.experiment())].tolist()) - embedded[store.paths]
                total += (len(unseen) - len(store.read(list(unseen)))) * seconds
                embedded[store.paths] |= unseen
            bar.advance()
    return total


def _what_sets_the_cost(job: Job) -> str:
    keys = protocol_of(job.cell)
    same_cost = ("seed", "steps", "data.test_domain", "data.fold")
    shape = {key: value for key, value in keys.items() if key not in same_cost and not isinstance(value, float)}
    return repr((shape, keys["model.freeze_share"], isinstance(keys.get("data.test_domain"), list)))


def _time(job: Job) -> Rates:
    device, experiment = hardware.best_device(job.cell.settings.device), job.experiment()
    per_step, models = _time_step(experiment, device) if experiment.settings.steps else (0.0, 1)
    backbone = first_backbone(experiment, device)
    per_image, pixel_range = _time_image(experiment, backbone), job.table.pixel_range
    scored = 0 if backbone.settings.frozen else len(experiment.split.scored) * models
    embeddings = []
    if len(rows_to_embed(experiment)):
        embeddings.append(Embedding(store_of(backbone, pixel_range), rows_to_embed, per_image))
    if (sft := experiment.method.one(Sft)) and sft.frozen:
        refiner = frozen_refiner_backbone(experiment, backbone, sft.model, SINGLE_PROCESS)
        seconds = _time_image(experiment, refiner)
        embeddings.append(Embedding(store_of(refiner, pixel_range), frozen_refiner_rows, seconds))
    return Rates(per_step / experiment.settings.batch_size, per_image * scored, embeddings)


def _time_image(experiment: Experiment, backbone: Backbone) -> float:
    """Returns the seconds that it takes to score or embed an image."""
    loader = EvalLoader(experiment.table.images, backbone.preprocessing, backbone.precision)
    rows, started = experiment.split.pool[:1].repeat(chunk_size(backbone.preprocessing)), time.monotonic()
    shared_outputs(backbone.model, loader, rows, workers=0)
    return (time.monotonic() - started) / len(rows)


def _time_step(experiment: Experiment, device: torch.device) -> tuple[float, int]:
    """Returns the seconds of a step, and how many models an evaluation scores."""
    step, batches = trial_step(experiment.with_settings(compile=False), device)

    take_step, untimed = runner_of(step), STEPS_TO_CAPTURE if step.settings.cuda_graph else 0
    for index, batch in enumerate(batches.load(range(untimed), device, int(step.settings.workers))):
        take_step(batch, index % step.settings.steps)
    stopwatch, deadline = Stopwatch(device, batches.images_per_step), float("inf")
    for index, batch in enumerate(
        stopwatch.watch(batches.load(range(MOST_TIMED_STEPS), device, int(step.settings.workers)))
    ):
        take_step(batch, (untimed + index) % step.settings.steps)
        if time.monotonic() > deadline and index >= 2:
            break
        deadline = min(deadline, time.monotonic() + TIMED_SECONDS)
    with stopwatch.paused():
        return stopwatch.read()["time/seconds_per_step"], 2 if step.average else 1
