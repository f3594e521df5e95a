"""Gets a sweep's runs done, on this machine. Each way returns why runs failed, by folder."""

import gc
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

from lowland.commands.sweep.plan import Job
from lowland.data.table import ImageTable
from lowland.run.experiment import Recipe
from lowland.run.folder.run_folder import recipe_text
from lowland.run.training import run
from lowland.utils import hardware
from lowland.utils.messages import InputError, Stopped, TrainingError, note, progress
from lowland.utils.process import deferred_signals

Failures = dict[Path, str]


class Run(NamedTuple):
    path: Path
    recipe: Recipe
    table: ImageTable | None = None
    """Without it, the run reads its sources."""


def one_by_one(runs: list[Run], nproc: int) -> Failures:
    failures = {}
    for number, (path, recipe, table) in enumerate(runs, 1):
        note(f"\nRun {number} of {len(runs)}")
        try:
            note(str(run(recipe, path, nproc, table)))
        except Stopped:
            raise
        except Exception as error:
            note(f"failed: {error}" if isinstance(error, InputError | TrainingError) else traceback.format_exc())
            failures[path] = str(error)
        if torch.cuda.is_initialized():
            gc.collect()  # or this run's memory on the GPU may still be held during the next
    return failures


def side_by_side(jobs: list[Job], nproc: int, slots: int) -> Failures:
    """Each run is a command of its own, with its output in its folder's train.log."""
    waiting, failures = jobs[::-1], {}
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    with deferred_signals(impatient=False) as signals, progress("sweep", len(jobs), "runs") as bar:
        while (waiting or running) and not signals:
            for slot in range(slots):
                if waiting and slot not in running:
                    job = waiting.pop()
                    running[slot] = job, _start(job, nproc, slot, slots)
            time.sleep(0.2)
            for slot, (job, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    if process.returncode:
                        failures[job.folder.path] = _last_words(job, process.returncode)
                    note(f"{job.folder.path}: {failures.get(job.folder.path) or job.folder.read_result()}")
                    bar.advance()
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.wait()
    if signals:
        raise Stopped("Stopped, and saved the runs under way. The same command goes on from there.")
    return failures


def share_of_machine(slot: int, slots: int, nproc: int, device: str = "auto") -> dict[str, str]:
    """The environment of a slot's runs. With more slots than GPUs, runs share them."""
    environment = {"OMP_NUM_THREADS": str(max(1, hardware.cores() // slots))}
    if device in ("auto", "cuda") and (count := torch.cuda.device_count()):
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[(slot * nproc + rank) % count] for rank in range(nproc))
    return environment


def _start(job: Job, nproc: int, slot: int, slots: int) -> subprocess.Popen[bytes]:
    recipe = job.folder.path / "planned.yaml"
    recipe.write_text(recipe_text(job.recipe.sections()), "utf-8")
    command = [sys.executable, "-m", "lowland", "train", str(recipe.absolute())]
    command += [f"--out={job.folder.path}", f"--nproc={nproc}"]
    device = job.recipe.settings.device
    if job.recipe.settings.workers == "auto":
        command.append(f"workers={hardware.best_workers(hardware.best_device(device), runs=slots * nproc)}")
    environment = share_of_machine(slot, slots, nproc, device)
    with job.folder.log.open("ab") as log:
        # In a session of its own, a run hears of Ctrl-C once, from us.
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment, start_new_session=True)


def _last_words(job: Job, exit_code: int) -> str:
    if exit_code < 0:
        return f"killed by {signal.Signals(-exit_code).name}"
    return job.folder.log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")
