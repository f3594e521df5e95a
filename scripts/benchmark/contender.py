"""One way to take a step, in a process of its own, so that it shares no allocator or cache with another."""

import resource
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, count
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from lowland.common.capture import CapturedStep, runner_of
from lowland.common.data.batches import Batch
from lowland.common.data.loaders import DeviceViewLoader, ResidentViewLoader
from lowland.common.methods.sft import Sft
from lowland.run.experiment import draw_experiment
from lowland.run.recipes import load_recipe
from lowland.run.stages.train import trial_step
from lowland.utils import hardware
from lowland.utils.distributed import DistributedContext
from lowland.utils.process import tune_process

SHORTEST_SAMPLE = 0.5  # seconds
LOADED_BATCHES = 64
QUEUED_STEPS = 64
STEPS_TO_CAPTURE = 64  # in which all six phases of sft come up twice


class Footprint(NamedTuple):
    flops: float
    tensor_bytes: int
    """The most that a step holds, beyond what is kept between steps."""
    process_bytes: int
    loading: float
    """Seconds a batch."""
    in_workers: bool
    warm_up: float
    operations: float
    busy: float | None

    def share_waiting(self, step: float) -> float:
        """Workers load while the step runs."""
        return max(0, 1 - step / self.loading) if self.in_workers else self.loading / (self.loading + step)


class Contender:
    def __init__(self, arguments: list[str], baseline: Callable[[nn.Module], Callable[[Batch], None]] | None) -> None:
        """Our step for the recipe in `arguments`, or `baseline` on that recipe's model and batches."""
        recipe, self.device = load_recipe(*arguments), hardware.best_device()
        settings, sft = recipe.settings, recipe.method.one(Sft)
        step, batches = trial_step(draw_experiment(recipe), self.device)
        self.batches = batches.load(range(settings.steps), self.device, int(step.settings.workers))
        self.period = sft.every if sft else 1
        self.batch = next(self.batches)
        on_device = isinstance(batches.view_loader, DeviceViewLoader | ResidentViewLoader)
        self.in_workers = bool(step.settings.workers) and not on_device
        torch.backends.cudnn.benchmark = True
        self.step, self.runner, numbers = step, runner_of(step), count()
        if baseline:
            self.update = self.eager = baseline(step.network.model.to(memory_format=torch.contiguous_format))
        else:
            tune_process()
            self.update = lambda batch: self.runner(batch, next(numbers))
            self.eager = lambda batch: step(batch, next(numbers))
        started = time.perf_counter()
        for _ in range(STEPS_TO_CAPTURE if step.settings.cuda_graph else 1):
            self.update(self.batch)
        wait_for(self.device)
        self.warm_up = time.perf_counter() - started

    def form(self) -> str:
        graphs = len(self.runner.replays) if isinstance(self.runner, CapturedStep) else 0
        if isinstance(self.runner, CapturedStep) and self.runner.fault:
            return f"FAILED: {self.runner.fault}"
        settings = self.step.settings
        return f"{settings.precision}, {'compiled, ' * bool(settings.compile)}{graphs} graphs"

    def time(self) -> float:
        """Seconds a step, on a batch that is there already."""
        return self._seconds(lambda: self.update(self.batch), SHORTEST_SAMPLE)

    def time_with_data(self) -> float:
        """Once the batches that were made ahead are used up."""
        for _ in range(LOADED_BATCHES):
            next(self.batches)
        return self._seconds(lambda: self.update(next(self.batches)), 4 * SHORTEST_SAMPLE)

    def operations(self) -> float:
        """What the host dispatches in a step. Counting turns compiled code off, but not a replay."""
        with torch.compiler.set_stance("force_eager"), Operations() as operations:
            for _ in range(self.period):
                self.update(self.batch)
        return operations.total / self.period

    def all_reduces(self) -> float:
        """Of gradients, counted in a group of one process. This ends the timing, since the group stays."""
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        alone = DistributedContext(cpu_group=torch.distributed.group.WORLD)
        for network in self.step.networks:
            network.parallel = replace(network.parallel, distributed=alone)
        with torch.compiler.set_stance("force_eager"), Operations() as operations:
            for _ in range(self.period):
                self.eager(self.batch)
        torch.distributed.destroy_process_group()
        return operations.by_name["c10d::allreduce_"] / self.period

    def busy(self) -> float | None:
        """Seconds a step in which a GPU runs kernels."""
        if self.device.type != "cuda":
            return None
        with profile(activities=[ProfilerActivity.CUDA]) as recording:
            for _ in range(4 * self.period):
                self.update(self.batch)
            wait_for(self.device)
        kernels = [each for each in recording.key_averages() if each.device_type == DeviceType.CUDA]
        return sum(each.self_device_time_total for each in kernels) / 1e6 / (4 * self.period)

    def footprint(self) -> Footprint:
        process_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tensor_bytes = _peak_bytes(lambda: self.eager(self.batch), self.device)
        with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
            for _ in range(self.period):
                self.eager(self.batch)
        started = time.perf_counter()
        for _ in range(LOADED_BATCHES):
            next(self.batches)
        wait_for(self.device)
        loading = (time.perf_counter() - started) / LOADED_BATCHES
        sizes = counter.get_total_flops() / self.period, tensor_bytes, process_bytes
        return Footprint(*sizes, loading, self.in_workers, self.warm_up, self.operations(), self.busy())

    def _seconds(self, work: Callable[[], None], at_least: float) -> float:
        wait_for(self.device)
        started, steps = time.perf_counter(), 0
        while steps % self.period or time.perf_counter() - started < at_least:
            work()
            steps += 1
            if steps % QUEUED_STEPS == 0:  # or the host, which a replay hardly holds up, would queue minutes of work
                wait_for(self.device)
        wait_for(self.device)
        return (time.perf_counter() - started) / steps


class Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.by_name = Counter[str]()
        self.seconds = 0.0

    @property
    def total(self) -> int:
        return self.by_name.total()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.by_name[operation.name()] += 1
        started = time.perf_counter()
        result = operation(*args, **(kwargs or {}))
        self.seconds += time.perf_counter() - started
        return result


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
