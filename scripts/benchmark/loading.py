"""The host's time for a batch of large images, by where its views are made."""

import os
import time
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from lowland.common.data.batches import Batches
from lowland.run.experiment import draw_experiment
from lowland.run.recipes import load_recipe
from lowland.run.stages.backbone import first_backbone
from lowland.run.stages.train import image_batches
from lowland.utils.distributed import SINGLE_PROCESS
from scripts.benchmark.contender import Operations

BATCHES = 10


def race_loading(arguments: list[str], rounds: int) -> None:
    """On one core and with no workers. The device's operations are counted, and neither run nor timed."""
    experiments = {way: draw_experiment(load_recipe(*arguments, f"data.views={way}")) for way in ("workers", "device")}
    backbone = first_backbone(experiments["device"], torch.device("cpu"))
    batches = {way: image_batches(experiment, backbone, SINGLE_PROCESS) for way, experiment in experiments.items()}
    rows = {"device, first pass": "device", "device, cached": "device", "workers, cached": "workers"}
    threads, samples = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for _ in range(rounds):
        with TemporaryDirectory() as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache):
            samples.append({name: _host_work(batches[way], way) for name, way in rows.items()})
    torch.set_num_threads(threads)

    print(
        f"\n| Views of {batches['device'].images_per_step} images | Host, ms | Share | Operations |\n|---|---|---|---|"
    )
    seconds = {name: median(sample[name][0] for sample in samples) for name in rows}
    for name, (_, operations) in samples[0].items():
        share = seconds[name] / seconds["workers, cached"]
        print(f"| {name} | {1000 * seconds[name]:.1f} | {share:.0%} | {operations:.0f} |", flush=True)


def _host_work(batches: Batches, way: str) -> tuple[float, float]:
    """Returns the host's seconds for a batch, and the number of torch's operations."""
    with Operations() as operations:
        started = time.perf_counter()
        for _ in batches.load(range(BATCHES), torch.device("meta"), workers=0):
            pass
        seconds = time.perf_counter() - started
    if way == "device":
        seconds -= operations.seconds
    return seconds / BATCHES, operations.total / BATCHES
