"""What this machine has, and what `auto` becomes on it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch

Precision = Literal["fp32", "bf16", "fp16"]


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def best_precision(device: torch.device) -> Precision:
    """bf16 where the hardware has instructions for it. Emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bf16" if native else "fp32"


def best_workers(device: torch.device, runs: int = 1) -> int:
    """Loader processes: the spare cores of a GPU machine, but few where the cores do the training."""
    share = cores() // runs // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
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


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each step on a CPU would fault all its activations in again.

    This changes the whole process, so only our own commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
