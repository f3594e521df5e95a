"""Runs a recipe over lists of values, seeds, held-out domains and random draws."""

from dataclasses import dataclass
from pathlib import Path

from lowland.commands.sweep.estimate import estimate_seconds
from lowland.commands.sweep.plan import Job, check
from lowland.commands.sweep.runners import Failures, Run, one_by_one, side_by_side
from lowland.commands.sweep.slurm import on_slurm, require_slurm
from lowland.run.recipes.keys import split_overrides
from lowland.utils import hardware
from lowland.utils.distributed import require_gpus
from lowland.utils.messages import InputError, TrainingError, duration, each_warning_once, note


@dataclass(frozen=True)
class Resources:
    nproc: int
    jobs: int | None
    slurm: list[str] | None


def sweep(jobs: list[Job], out: Path, resources: Resources, dry_run: bool) -> None:
    if not jobs:
        raise InputError("There is no labeled domain to hold out. Lay the images out as DOMAIN/CLASS/image.")
    with each_warning_once():
        descriptions, device = check(jobs, resources.nproc), jobs[0].cell.settings.device
        waiting = [job for job in jobs if not job.folder.result.exists()]
        summary = f"{len(jobs):,} runs in {out}: {len(jobs) - len(waiting):,} finished, {len(waiting):,} to go"
        if dry_run:
            where = hardware.describe(hardware.best_device(device))
            print(f"{summary}, in about {duration(estimate_seconds(waiting))} if run one by one on {where}.")
            return
        if resources.slurm is None:
            require_gpus(resources.nproc, device)
        else:
            require_slurm()
        note(f"{summary}.")
        for job, description in zip(jobs, descriptions, strict=True):
            job.folder.create()
            planned = {"recipe": job.cell.sections(), "draw": job.draw, "drawn": job.drawn}
            job.folder.write_plan(planned | description)
        if waiting and (failures := _run(waiting, out, resources)):
            lines = [f"{path}: {cause}" for path, cause in failures.items()]
            raise TrainingError("\n".join([f"{len(failures)} of {len(waiting)} runs failed:", *lines]))


def _run(jobs: list[Job], out: Path, resources: Resources) -> Failures:
    if resources.slurm is not None:
        return on_slurm(jobs, resources.nproc, resources.jobs, split_overrides(resources.slurm), out)
    if resources.jobs and resources.jobs > 1:
        return side_by_side(jobs, resources.nproc, resources.jobs)
    return one_by_one([Run(job.folder.path, job.recipe, job.table) for job in jobs], resources.nproc)
