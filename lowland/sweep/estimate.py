"""How long a sweep will take, from a few real steps of each method on this machine."""

import time

import torch

from lowland.common.evaluation.outputs import confusions
from lowland.common.runs.tracking import read_metrics
from lowland.common.training.build import build_step
from lowland.common.training.stopwatch import Stopwatch
from lowland.common.utils import hardware
from lowland.common.utils.progress import progress
from lowland.sweep.plan import Job

TIMED_SECONDS = 2
EVALUATED_IMAGES = 256


def estimate_seconds(jobs: list[Job]) -> float:
    """It is rough: it leaves out compilation and `swad.every`, and takes time to be proportional to the batch size."""
    rates: dict[str, tuple[float, float]] = {}
    total = 0.0
    with progress("timing", len(jobs), "runs") as bar:
        for job in jobs:
            cost = _what_sets_the_cost(job)
            if cost not in rates:
                rates[cost] = _time(job)
            per_image, per_evaluation = rates[cost]
            settings = job.recipe.settings
            left = settings.steps - max((line["step"] for line in read_metrics(job.folder.metrics)), default=0)
            total += left * settings.batch_size * per_image + -(-left // settings.evaluate_every) * per_evaluation
            bar.advance()
    return total


def _what_sets_the_cost(job: Job) -> str:
    keys = job.cell.protocol()
    same_cost = ("seed", "steps", "data.test_domain")
    shape = {key: value for key, value in keys.items() if key not in same_cost and not isinstance(value, float)}
    return repr((shape, keys["model.freeze_share"], isinstance(keys.get("data.test_domain"), list)))


def _time(job: Job) -> tuple[float, float]:
    """Seconds a step for each image of `batch_size`, and seconds an evaluation."""
    device, trainer = hardware.best_device(), job.trainer()
    trainer.settings = trainer.settings.model_copy(update={"compile": False})
    step, batches = build_step(trainer, device)
    stopwatch, deadline = Stopwatch(device, batches.images_per_step), float("inf")
    for index, batch in enumerate(stopwatch.watch(batches.load(range(200), device, int(step.settings.workers)))):
        step(batch, index % step.settings.steps)
        if time.monotonic() > deadline and index >= 2:
            break
        deadline = min(deadline, time.monotonic() + TIMED_SECONDS)
    with stopwatch.paused():
        per_step = stopwatch.read()["time/seconds_per_step"]

    models: list[torch.nn.Module] = [step.network.model] * (2 if step.average else 1)
    sample = {"sample": trainer.split.labeled[:1].repeat(EVALUATED_IMAGES)}
    started = time.monotonic()
    confusions(models, job.catalog, batches.preprocessing, sample, workers=0)
    scored = sum(map(len, trainer.scored_sets().values()))
    return per_step / step.settings.batch_size, (time.monotonic() - started) * scored / EVALUATED_IMAGES
