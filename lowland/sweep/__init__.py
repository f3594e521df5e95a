"""Runs a recipe over lists of values, seeds, held-out domains and random draws."""

from pathlib import Path

from lowland.common import hardware
from lowland.common.console import duration, each_warning_once, note, warn
from lowland.common.errors import TrainingError
from lowland.common.stored import write_json
from lowland.sweep.estimate import estimate_seconds
from lowland.sweep.plan import Job, check, plan
from lowland.training import run


def sweep(
    recipe: str,
    overrides: list[str],
    out: Path,
    seeds: int = 1,
    draws: int = 1,
    cross_domain: bool = False,
    dry_run: bool = False,
) -> None:
    with each_warning_once():
        jobs = plan(recipe, overrides, out, seeds, draws, cross_domain)
        descriptions = check(jobs)
        waiting = [job for job in jobs if not job.folder.result.exists()]
        summary = f"{len(jobs):,} runs in {out}: {len(jobs) - len(waiting):,} finished, {len(waiting):,} to go"
        if dry_run:
            where = hardware.describe(hardware.best_device())
            print(f"{summary}, in about {duration(estimate_seconds(waiting))} on {where}.")
            return
        note(f"{summary}.")
        for job, description in zip(jobs, descriptions, strict=True):
            job.folder.create()
            write_json(
                job.folder.plan, {"recipe": job.cell.sections(), "draw": job.draw, "drawn": job.drawn} | description
            )
        _run_all(waiting)


def _run_all(jobs: list[Job]) -> None:
    failures = []
    for number, job in enumerate(jobs, 1):
        note(f"\nRun {number} of {len(jobs)}")
        try:
            note(str(run(job.recipe, job.folder.path, job.catalog)))
        except TrainingError as error:
            warn(str(error))
            failures.append(f"{job.folder.path}: {error}")
    if failures:
        raise TrainingError("\n".join([f"{len(failures)} of {len(jobs)} runs failed:", *failures]))
