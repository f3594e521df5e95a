"""Sends a sweep's runs to Slurm as one job array, through submitit."""

import os
import re
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lowland.common.recipe import Recipe
from lowland.common.utils.console import note, progress
from lowland.common.utils.errors import InputError, Stopped, needs_extra
from lowland.common.utils.memory import keep_freed_memory
from lowland.sweep.plan import Job
from lowland.sweep.runners import Failures
from lowland.training import run

WARNING_SECONDS = 120
CPUS_PER_GPU = 8


@dataclass(frozen=True)
class Task:
    recipe: Recipe
    path: Path
    nproc: int

    def __call__(self) -> None:
        keep_freed_memory()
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
        submitted = executor.submit_array([Task(job.recipe, job.folder.path.absolute(), nproc) for job in jobs])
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
