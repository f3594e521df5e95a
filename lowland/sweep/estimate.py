"""How long a sweep will take, from a few real steps of each method on this machine."""

import time
from collections import defaultdict
from typing import NamedTuple

from lowland.common.evaluation.embedding import Embedding
from lowland.common.evaluation.outputs import EvalLoader, chunk_size, shared_outputs
from lowland.common.runs.result import read_metrics
from lowland.common.training.build import build_step, trunk_of
from lowland.common.training.fit_head import rows_to_fit
from lowland.common.training.stopwatch import Stopwatch
from lowland.common.utils import hardware
from lowland.common.utils.distributed import SINGLE_PROCESS
from lowland.common.utils.progress import progress
from lowland.sweep.plan import Job

TIMED_SECONDS = 2


class Rates(NamedTuple):
    """In seconds."""

    of_batch_image: float
    """A step, for each image of `batch_size`."""
    of_evaluation: float
    embedding: Embedding | None
    """What the run embeds its images with, if it does."""
    of_embedded_image: float


def estimate_seconds(jobs: list[Job]) -> float:
    """It is rough: it leaves out compilation, `swad.every` and fitting, and takes time to grow with the batch size."""
    rates: dict[str, Rates] = {}
    embedded: dict[str, set[int]] = defaultdict(set)
    total = 0.0
    with progress("timing", len(jobs), "runs") as bar:
        for job in jobs:
            cost = _what_sets_the_cost(job)
            if cost not in rates:
                rates[cost] = _time(job)
            rate, settings = rates[cost], job.recipe.settings
            left = settings.steps - max((line["step"] for line in read_metrics(job.folder.metrics)), default=0)
            evaluations = -(-left // settings.evaluate_every) + settings.evaluate_start
            total += left * settings.batch_size * rate.of_batch_image + evaluations * rate.of_evaluation
            if rate.embedding:
                trainer, seen = job.trainer(), embedded[rate.embedding.fingerprint]
                rows = trainer.split.rows if settings.model.frozen else rows_to_fit(trainer)
                new = set(rate.embedding.missing(job.table.hashes[rows]).tolist()) - seen
                total += len(new) * rate.of_embedded_image
                seen |= new
            bar.advance()
    return total


def _what_sets_the_cost(job: Job) -> str:
    keys = job.cell.protocol()
    same_cost = ("seed", "steps", "data.test_domain", "data.fold")
    shape = {key: value for key, value in keys.items() if key not in same_cost and not isinstance(value, float)}
    return repr((shape, keys["model.freeze_share"], isinstance(keys.get("data.test_domain"), list)))


def _time(job: Job) -> Rates:
    device, trainer = hardware.best_device(), job.trainer()
    trainer.settings = trainer.settings.model_copy(update={"compile": False, "steps": max(1, trainer.settings.steps)})
    step, batches = build_step(trainer, device)
    network, trunk, embedding = step.network, trunk_of(batches), None
    if trunk:
        embedding = trunk.embedding
    elif isinstance(trainer.settings.model.fit_head, str) and trainer.fits_head:
        embedding = Embedding(network.model, network.head, batches.preprocessing)

    stopwatch, deadline = Stopwatch(device, batches.images_per_step), float("inf")
    for index, batch in enumerate(stopwatch.watch(batches.load(range(200), device, int(step.settings.workers)))):
        step(batch, index % step.settings.steps)
        if time.monotonic() > deadline and index >= 2:
            break
        deadline = min(deadline, time.monotonic() + TIMED_SECONDS)
    with stopwatch.paused():
        per_step = stopwatch.read()["time/seconds_per_step"]

    views = EvalLoader(job.table.images, batches.preprocessing)
    rows, started = trainer.split.labeled[:1].repeat(chunk_size(views.preprocessing)), time.monotonic()
    shared_outputs(trunk.embedding.trunk if trunk else network.model, views, rows, 0, SINGLE_PROCESS)
    per_image = (time.monotonic() - started) / len(rows)
    scored = 0 if trunk else sum(map(len, trainer.scored_sets().values())) * (2 if step.average else 1)
    return Rates(per_step / step.settings.batch_size, per_image * scored, embedding, per_image)
