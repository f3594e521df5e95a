"""Gets a sweep's runs done as one Slurm job array."""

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

from lowland.commands.sweep.plan import Job
from lowland.commands.sweep.runners import Failures, Run, one_by_one
from lowland.utils.files import read_json, write_json
from lowland.utils.messages import InputError, Stopped, TrainingError, counted, needs_extra, note, progress, some, warn
from lowland.utils.process import tune_process

WARNING_SECONDS = 120
CPUS_PER_GPU = 8
USUAL_ARRAY_SIZE = 1001


@dataclass(frozen=True)
class SlurmJob:
    """A task of the array, which does its runs in turn."""

    runs: list[Run]
    nproc: int

    def __call__(self) -> None:
        tune_process()
        signal.signal(signal.SIGTERM, lambda number, _: _requeue_after(number))  # while there is nothing to save
        try:
            failures = one_by_one(self.runs, self.nproc)
        except Stopped as stop:
            _requeue_after(stop.signal)
            raise
        if failures:
            raise TrainingError(f"{counted(len(failures), 'run')} failed: {some(failures)}.")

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
    """Submits the runs that are not in the queue already, and waits for all. If that is interrupted, they go on."""
    logs, names = out / "slurm", {os.path.relpath(job.folder.path, out): job for job in jobs}
    record = logs / "submitted.json"  # each run's task, by its folder
    tasks: dict[str, str] = read_json(record) if record.exists() else {}
    arrays = set(filter(_in_queue, {_array_of(tasks[name]) for name in names.keys() & tasks}))
    new = {name: job for name, job in names.items() if _array_of(tasks.get(name, "")) not in arrays}
    if len(new) < len(jobs):
        note(f"Waiting for {counted(len(jobs) - len(new), 'run')} of Slurm job {', '.join(sorted(arrays))}.")
    if new:
        tasks |= zip(new, _submit(list(new.values()), nproc, at_once, given, logs), strict=True)
        write_json(record, tasks)
        arrays.add(array := _array_of(tasks[next(iter(new))]))
        note(
            f"Submitted Slurm job {array}, with logs in {logs}. "
            f"Ctrl-C ends the waiting, and `scancel {array}` the runs."
        )

    with progress("sweep", len(jobs), "runs") as bar:
        while any(map(_in_queue, arrays)):
            time.sleep(10)
            bar.advance(sum(job.folder.result.exists() for job in jobs) - bar.done)
    unfinished = {name: job.folder for name, job in names.items() if not job.folder.result.exists()}
    return {folder.path: f"see {logs / tasks[name]}_0_log.err" for name, folder in unfinished.items()}


def _submit(jobs: list[Job], nproc: int, at_once: int | None, given: dict[str, str], logs: Path) -> list[str]:
    """Returns each run's task. Where an array cannot have a task for each run, a task has several."""
    import submitit

    options = sbatch_options(given, nproc, has_gpus(given.get("partition") or os.environ.get("SBATCH_PARTITION")))
    count = min(len(jobs), _largest_array())
    executor = submitit.SlurmExecutor(logs, max_num_timeout=1000)
    executor.update_parameters(
        job_name="lowland",
        signal_delay_s=WARNING_SECONDS,
        array_parallelism=at_once or count,
        additional_parameters=options,
        srun_args=[f"--cpus-per-task={options['cpus-per-task']}"],  # some versions of srun do not inherit it
    )
    shares = ([Run(job.folder.path.absolute(), job.recipe) for job in jobs[task::count]] for task in range(count))
    try:
        submitted = executor.submit_array([SlurmJob(runs, nproc) for runs in shares])
    except submitit.core.utils.FailedJobError as error:
        said = " ".join(str(error).split())
        raise InputError(f"Slurm refused the runs: {said} Check the --slurm options.") from error
    return [submitted[place % count].job_id for place in range(len(jobs))]


def _largest_array() -> int:
    """Returns how many tasks an array may have. It is never over the usual limit, since a user's jobs have one too."""
    said = subprocess.getoutput("scontrol show config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", said)
    return max(1, min([USUAL_ARRAY_SIZE, *map(int, limits)]) - 1)


def _array_of(task: str) -> str:
    return task.partition("_")[0]


def _in_queue(array: str) -> bool:
    """submitit asks `sacct`, which needs an accounting database that not every cluster has."""
    answer = subprocess.run(["squeue", "--noheader", "--jobs", array], capture_output=True, text=True)
    if answer.returncode and "Invalid job id" not in answer.stderr:
        warn(f"Slurm job {array} may still be in the queue, but squeue says: {answer.stderr.strip()}")
        return True
    return bool(answer.stdout.strip())
