"""The processes that train one run together.

Each runs the model on its share of the images. The logits are then gathered, so every process computes the same loss
of the whole batch, and no objective or rule needs to know that there are others.
"""

import atexit
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lowland.utils import hardware
from lowland.utils.launcher import launched_ranks
from lowland.utils.messages import InputError, LostProcess, quietly

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    cpu_group: Any = None
    """A group for small values on the CPU, so that sharing them never waits for the device."""
    download_group: Any = None
    """A group for waiting while one process downloads."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def launched(self) -> bool:
        return self.cpu_group is not None

    def shard(self, count: int) -> range:
        """This process's positions among `count`."""
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replaces `tensor` with its sum over the processes."""
        if self.launched:
            with _watching_peers():
                dist.all_reduce(tensor, group=self.cpu_group if tensor.is_cpu else None)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every process's tensor, stacked. A gradient flows to this process's own, so gradients must be added up."""
        everyones = [torch.empty_like(tensor) for _ in range(self.world_size)]
        if self.launched:
            with _watching_peers():
                dist.all_gather(everyones, tensor.detach().contiguous())
        everyones[self.rank] = tensor
        return torch.stack(everyones)

    def any_process(self, flag: bool) -> bool:
        return self.start_any_process(flag)()

    def start_any_process(self, flag: bool) -> Callable[[], bool]:
        """Asks the others while work goes on. It never involves the device."""
        if not self.launched:
            return lambda: flag
        flags = torch.zeros(self.world_size, 1, dtype=torch.uint8)
        with _watching_peers():
            work = dist.all_gather(list(flags), flags.new_full((1,), flag), self.cpu_group, async_op=True)

        def answer() -> bool:
            with _watching_peers():
                work.wait()
            return bool(flags.any())

        return answer

    def run_on_all(self, work: Callable[[], T], takes_part: bool = True) -> list[T]:
        """Runs `work` in the processes that take part, and gathers the small results. Bad input is raised in all."""
        outcomes: list[Any] = [_attempt(work, takes_part)] * self.world_size
        if self.launched:
            with _watching_peers():
                dist.all_gather_object(outcomes, outcomes[0], self.download_group)
        return _results(outcomes)

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` in the main process and gives its result to all, so nodes need no common disk."""
        outcomes = [_attempt(work, self.is_main)]
        if self.launched:
            with _watching_peers():
                dist.broadcast_object_list(outcomes, 0, self.download_group)
        return _results(outcomes)[0]

    def local_main_first(self, work: Callable[[], T]) -> T:
        """Runs `work` in one process of each node first, so the others find its downloads in the cache."""
        results: list[T] = []
        for turn in (self.local_rank == 0, self.local_rank > 0):
            self.run_on_all(lambda: results.append(work()), turn)
        return results[0]


SINGLE_PROCESS = DistributedContext()


@contextmanager
def init_distributed(device: str = "auto") -> Iterator[DistributedContext]:
    """The process group that a launcher started this process in, if one did. `device` is the recipe's key."""
    if not (ranks := launched_ranks()):
        with torch.cuda.device(hardware.best_device(device)) if ":" in device else nullcontext():
            yield SINGLE_PROCESS
        return
    local_rank, on_gpus = ranks.local_rank, hardware.best_device(device).type == "cuda"
    # Under `srun --gpus-per-task`, each task sees only its own GPU.
    has_own_gpu = "SLURM_GPUS_PER_TASK" in os.environ and "LOCAL_RANK" not in os.environ
    require_gpus(1 if has_own_gpu else ranks.local_world_size, device)
    if on_gpus:
        torch.cuda.set_device(device if ":" in device else 0 if has_own_gpu else local_rank)
    if not dist.is_initialized():  # a script may call `train` several times
        dist.init_process_group(
            "nccl" if on_gpus else "gloo",
            rank=ranks.rank,
            world_size=ranks.world_size,
            device_id=hardware.best_device() if on_gpus else None,
        )
    groups = dist.new_group(backend="gloo"), dist.new_group(backend="gloo", timeout=timedelta(days=1))
    distributed = DistributedContext(dist.get_rank(), dist.get_world_size(), local_rank, *groups)
    atexit.unregister(_leave_group)  # after a fault, that would wait for processes that are gone
    with nullcontext() if distributed.is_main else quietly():
        yield distributed
    atexit.register(_leave_group)


def _leave_group() -> None:
    gc.collect()  # NCCL waits for as long as any CUDA graph holds one of its collectives (pytorch issue 115388)
    if dist.is_initialized():
        dist.destroy_process_group()


def require_gpus(processes: int, device: str) -> None:
    if ":" in device and processes > 1:
        raise InputError(f"device={device} is one GPU. For several, set CUDA_VISIBLE_DEVICES instead.")
    if hardware.best_device(device).type == "cuda" and (gpus := torch.cuda.device_count()) < processes:
        raise InputError(f"{processes} processes need a GPU each, but this machine shows {gpus}. Start at most {gpus}.")


def _attempt(work: Callable[[], T], takes_part: bool) -> list[T] | InputError:
    try:
        return [work()] if takes_part else []
    except InputError as error:
        return error


def _results(outcomes: list[list[T] | InputError]) -> list[T]:
    results = []
    for outcome in outcomes:
        if isinstance(outcome, InputError):
            raise outcome
        results += outcome
    return results


@contextmanager
def _watching_peers() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:  # which is a RuntimeError too, and this process's own fault
        raise
    except RuntimeError as error:
        raise LostProcess(
            "Another process of this run has died or stopped answering. The same command goes on from the last "
            f"checkpoint. ({str(error).splitlines()[0]:.200})"
        ) from error
