"""One way to take a step, in a process of its own, so that it shares no allocator or cache with another."""

import resource
import time
from collections.abc import Callable
from itertools import accumulate, count
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from lowland.common.data.batches import Batch
from lowland.common.data.views.resident import ResidentViewLoader
from lowland.common.methods.sft import Sft
from lowland.common.training.build import build_step
from lowland.common.utils import hardware
from lowland.recipes import load_recipe

SHORTEST_SAMPLE = 0.5  # seconds
LOADED_BATCHES = 64


class Footprint(NamedTuple):
    flops: float
    tensor_bytes: int
    """The most that a step holds, beyond what is kept between steps."""
    process_bytes: int
    loading: float
    """Seconds a batch."""
    in_workers: bool

    def share_waiting(self, step: float) -> float:
        """Workers load while the step runs."""
        return max(0, 1 - step / self.loading) if self.in_workers else self.loading / (self.loading + step)


class Contender:
    def __init__(self, arguments: list[str], baseline: Callable[[nn.Module], Callable[[Batch], None]] | None) -> None:
        """Our step for the recipe in `arguments`, or `baseline` on that recipe's model and batches."""
        recipe, self.device = load_recipe(*arguments), hardware.best_device()
        settings, sft = recipe.settings, recipe.method.one(Sft)
        step, batches = build_step(recipe.trainer(), self.device)
        self.batches = batches.load(range(settings.steps), self.device, int(step.settings.workers))
        self.period = sft.every if sft else 1
        self.batch = next(self.batches)
        self.in_workers = bool(step.settings.workers) and not isinstance(batches.view_loader, ResidentViewLoader)
        torch.backends.cudnn.benchmark = True
        if baseline:
            self.update = baseline(step.network.model.to(memory_format=torch.contiguous_format))
        else:
            hardware.keep_freed_memory()
            numbers = count()
            self.update = lambda batch: step(batch, next(numbers))

    def time(self) -> float:
        """Seconds a step, on a batch that is there already."""
        started, steps = time.perf_counter(), 0
        while steps % self.period or time.perf_counter() - started < SHORTEST_SAMPLE:
            self.update(self.batch)
            steps += 1
        wait_for(self.device)
        return (time.perf_counter() - started) / steps

    def footprint(self) -> Footprint:
        process_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tensor_bytes = _peak_bytes(lambda: self.update(self.batch), self.device)
        with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
            for _ in range(self.period):
                self.update(self.batch)
        started = time.perf_counter()
        for _ in range(LOADED_BATCHES):
            next(self.batches)
        wait_for(self.device)
        loading = (time.perf_counter() - started) / LOADED_BATCHES
        return Footprint(counter.get_total_flops() / self.period, tensor_bytes, process_bytes, loading, self.in_workers)


_in_this_process: list[Contender] = []


def start(*arguments: Any) -> None:
    _in_this_process.append(Contender(*arguments))


def answer(question: str) -> Any:
    return getattr(_in_this_process[0], question)()


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _peak_bytes(work: Callable[[], None], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
