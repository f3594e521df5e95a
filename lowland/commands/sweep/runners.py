"""Gets a sweep's runs done, on this machine or as one Slurm job array. Each way returns why runs failed, by folder."""

import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from lowland.commands.sweep.plan import Job
from lowland.run.experiment import Recipe
from lowland.run.folder.run_folder import recipe_text
from lowland.run.training import run
from lowland.utils import hardware
from lowland.utils.messages import InputError, Stopped, TrainingError, needs_extra, note, progress
from lowland.utils.process import deferred_signals, tune_process

Failures = dict[Path, str]
WARNING_SECONDS = 120
CPUS_PER_GPU = 8


def one_by_one(jobs: list[Job], nproc: int) -> Failures:
    failures = {}
    for number, job in enumerate(jobs, 1):
        note(f"\nRun {number} of {len(jobs)}")
        try:
            note(str(run(job.recipe, job.folder.path, nproc, job.table)))
        except Stopped:
            raise
        except Exception as error:
            note(f"failed: {error}" if isinstance(error, InputError | TrainingError) else traceback.format_exc())
            failures[job.folder.path] = str(error)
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


@dataclass(frozen=True)
class SlurmJob:
    recipe: Recipe
    path: Path
    nproc: int

    def __call__(self) -> None:
        tune_process()
        signal.signal(signal.SIGTERM, lambda number, _: _requeue_after(number))  # while there is nothing to save
        try:
            print(run(self.recipe, self.path, self.nproc))
        except Stopped as stop:
            _requeue_after(stop.signal)
            raise

    def checkpoint(self) -> Any:
        """What submitit runs after requeueing: the same again, which resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _requeue_after(number: int | None) -> None:
    """A time limit warns with SIGUSR2, and preemption with SIGTERM. submitit requeues on the first alone."""
    if number == signal.SIGUSR2 or (number == signal.SIGTERM and not _cancelled()):
        signal.raise_signal(signal.SIGUSR2)


def _cancelled() -> bool:
    """`scancel` sends SIGTERM too."""
    command = ["scontrol", "show", "job", os.environ.get("SLURM_JOB_ID", "")]
    job = subprocess.run(command, capture_output=True, text=True).stdout
    return bool(re.search("JobState=(CANCELLED|COMPLETING)", job)) and not re.search(r"PreemptTime=\d", job)


def has_gpus(partition: str | None) -> bool:
    """That partition, or else the default one, which `sinfo` marks with a star."""
    command = ["sinfo", "--noheader", "--format=%P %G", *(["--partition", partition] if partition else [])]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    chosen = [line for line in lines if partition or "*" in line] or lines
    return any("gpu" in line.split()[-1] for line in chosen if line.strip())


def require_slurm() -> None:
    if not find_spec("submitit"):
        raise InputError(needs_extra("--slurm", "slurm"))
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs sbatch, which this machine lacks. Run it on a login node, or use --jobs.")


def sbatch_options(given: dict[str, str], nproc: int, has_gpus: bool) -> dict[str, str]:
    """The user's options over ours. Asking for GPUs in any way replaces our way."""
    if broken := [key for key, value in given.items() if not f"{key}{value}".isprintable()]:
        raise InputError(f"The --slurm option {broken[0]!r} has a line break or the like in it. Write it on one line.")
    options = {key.replace("_", "-"): value for key, value in given.items()}
    usual = {"time": "1-00:00:00", "cpus-per-task": str(nproc * (CPUS_PER_GPU if has_gpus else 1))}
    if has_gpus and not any(key.startswith(("gpus", "gres")) for key in options):
        usual["gres"] = f"gpu:{nproc}"
    return usual | options


def on_slurm(jobs: list[Job], nproc: int, at_once: int | None, given: dict[str, str], out: Path) -> Failures:
    """Waits for the runs. If the waiting is interrupted, they go on."""
    import submitit

    options = sbatch_options(given, nproc, has_gpus(given.get("partition") or os.environ.get("SBATCH_PARTITION")))
    executor = submitit.SlurmExecutor(out / "slurm", max_num_timeout=1000)
    executor.update_parameters(
        job_name="lowland",
        signal_delay_s=WARNING_SECONDS,
        array_parallelism=at_once or len(jobs),
        additional_parameters=options,
    )
    try:
        submitted = executor.submit_array([SlurmJob(job.recipe, job.folder.path.absolute(), nproc) for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise InputError(
            f"Slurm refused the runs: {' '.join(str(error).split())} Check the --slurm options."
        ) from error
    array = submitted[0].job_id.split("_")[0]
    note(
        f"Submitted Slurm job {array}, with logs in {out / 'slurm'}. "
        f"Ctrl-C ends the waiting, and `scancel {array}` the runs."
    )

    with progress("sweep", len(jobs), "runs") as bar:
        while _in_queue(array):
            time.sleep(10)
            bar.advance(sum(job.folder.result.exists() for job in jobs) - bar.done)
    return {
        job.folder.path: f"see {sent.paths.stderr}"
        for job, sent in zip(jobs, submitted, strict=True)
        if not job.folder.result.exists()
    }


def _in_queue(array: str) -> bool:
    """submitit asks `sacct`, which needs an accounting database that not every cluster has."""
    answer = subprocess.run(["squeue", "--noheader", "--jobs", array], capture_output=True, text=True)
    return bool(answer.stdout.strip()) if answer.returncode == 0 else "Invalid job id" not in answer.stderr
