"""What this machine has, and what `auto` becomes on it."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Literal

import torch

from lowland.utils.launcher import launched_ranks
from lowland.utils.messages import InputError, note

Precision = Literal["fp32", "bf16", "fp16", "int8"]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def checked_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise InputError(f"A device is auto, cpu, cuda or cuda:N, and not '{name}'")
    return name


def best_device(asked: str = "auto") -> torch.device:
    """Returns the device that the `device` key names. `auto` is the current GPU, if torch can run on it."""
    if checked_device(asked) == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if asked != "auto":
            raise InputError(f"The device is {asked}, but torch finds no CUDA GPU. Choose auto or cpu.")
        if torch.backends.mps.is_available():
            note("Using the CPU. Lowland needs float64, which Apple's GPUs lack.")
        return torch.device("cpu")
    index = int(asked.partition(":")[2] or torch.cuda.current_device())
    if not (fault := _fault_of_gpu(index)):
        return torch.device("cuda", index)
    if asked != "auto":
        raise InputError(f"Cannot use {asked}, since {fault}. Choose another device.")
    note(f"Using the CPU, since {fault}.")
    return torch.device("cpu")


def _fault_of_gpu(index: int) -> str | None:
    if index >= (count := torch.cuda.device_count()):
        return f"the last GPU here is cuda:{count - 1}"
    major, minor = torch.cuda.get_device_capability(index)
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built_for, default=0):
        return f"this build of torch has no kernels for a card as old as {torch.cuda.get_device_name(index)}"
    return None


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    return torch.autocast(device.type, HALVES[precision]) if precision in HALVES else nullcontext()


def at_least_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def best_precision(device: torch.device) -> Precision:
    """bf16 where the hardware has instructions for it. Emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)  # from Ampere on
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bf16" if native else "fp32"


def has_amx() -> bool:
    """Whether the CPU has Intel's matrix units. Without them, int8 is faster than bf16."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def native_precision(wanted: Precision, device: torch.device) -> Precision:
    """Returns `wanted` if the device has instructions for it, and otherwise fp32."""
    if wanted == "int8":
        return wanted if device.type == "cpu" and torch.cpu.get_capabilities().get("avx2") else "fp32"
    is_native = wanted == best_precision(device) or (wanted == "fp16" and device.type == "cuda")
    return wanted if is_native else "fp32"


def best_workers(device: torch.device, runs: int = 1) -> int:
    """Loader processes: the spare cores of a GPU machine, but few where the cores do the training."""
    share = cores() // runs // (ranks.local_world_size if (ranks := launched_ranks()) else 1)
    return max(0, min(share - 1, 16)) if device.type == "cuda" else min(share // 4, 4)


@contextmanager
def fastest_kernels() -> Iterator[None]:
    """Lets cuDNN time its kernels for each shape, which a run never changes, unless it was told to be deterministic."""
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, not cudnn.deterministic
    try:
        yield
    finally:
        cudnn.benchmark = before


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} of {cores()} cores"
