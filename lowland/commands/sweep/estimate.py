"""How long a sweep will take, from a few real steps of each method on this machine."""

import math
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from lowland.commands.sweep.plan import Job
from lowland.common.capture import runner_of
from lowland.models.embedding import FeatureStore, PairStore, store_of
from lowland.models.scoring import EvalLoader, chunk_size, shared_outputs
from lowland.run.experiment import Experiment
from lowland.run.folder.result import read_metrics
from lowland.run.loop import Stopwatch
from lowland.run.recipes import protocol_of
from lowland.run.stages.backbone import first_backbone
from lowland.run.stages.head import rows_to_embed
from lowland.run.stages.train import trial_step
from lowland.utils import hardware
from lowland.utils.messages import progress

TIMED_SECONDS, MOST_TIMED_STEPS = 2, 30
STEPS_TO_CAPTURE = 24  # after which the usual phases have their CUDA graphs


class Rates(NamedTuple):
    """In seconds."""

    of_batch_image: float
    """A step, for each image of `batch_size`."""
    of_evaluation: float
    features: FeatureStore | PairStore | None
    """Where the run keeps its images' features, if it embeds any."""
    of_embedded_image: float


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
            if (store := rate.features) and not job.draw:
                unseen = set(job.table.hashes[rows_to_embed(job.experiment())].tolist()) - embedded[store.paths]
                total += (len(unseen) - len(store.read(list(unseen)))) * rate.of_embedded_image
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
    rows, started = experiment.split.pool[:1].repeat(chunk_size(backbone.preprocessing)), time.monotonic()
    shared_outputs(
        backbone.model, EvalLoader(job.table.images, backbone.preprocessing, backbone.precision), rows, workers=0
    )
    per_image = (time.monotonic() - started) / len(rows)
    scored = 0 if backbone.settings.frozen else len(experiment.split.scored) * models
    features = store_of(backbone, job.table.pixel_range) if len(rows_to_embed(experiment)) else None
    return Rates(per_step / experiment.settings.batch_size, per_image * scored, features, per_image)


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
