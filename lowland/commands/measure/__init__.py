"""`lowland measure`: how flat finished runs are, and which measure ranks their generalization gaps."""

from pathlib import Path
from typing import Any

import numpy as np

from lowland.commands.inference.classifier import load, load_as_trained
from lowland.commands.inference.predictions import ON_THIS_MACHINE, experiment_of, require_only_locations, with_images
from lowland.commands.measure.formats import FORMATS, draw_against_gap, draw_surfaces
from lowland.commands.measure.readings import (
    TITLES,
    Request,
    RunMeasures,
    Subject,
    compare_seeds,
    rank_correlations,
    read,
)
from lowland.curvature.landscape import Unmeasurable, measuring
from lowland.run.folder.run_folder import Measured, RunFolder
from lowland.run.folder.search import folders_below
from lowland.run.recipes import trusted_recipe
from lowland.run.recipes.keys import split_overrides
from lowland.utils import hardware
from lowland.utils.messages import InputError, note, progress, warn


def measure(words: list[str], form: str, pictures: Path | None, trust_code: bool, **wanted: Any) -> str:
    """Measures runs. `words` are folders with runs in or below them, and KEY=VALUE for data that has moved."""
    request = Request.of(**wanted)
    overrides = [word for word in words if "=" in word and not Path(word).exists() and "/" not in word.split("=")[0]]
    require_only_locations(split_overrides(overrides), "measure")
    folders = _finished_runs([Path(word) for word in words if word not in overrides])
    if pictures:
        RunFolder(pictures).create("--pictures")

    # Every run is opened first, so that a bad one is named before the long work.
    experiments = []
    for folder in folders:
        load(folder.path, trust_code=trust_code)
        folder.read_measures()
        experiment = experiment_of(trusted_recipe(folder, *ON_THIS_MACHINE, *overrides, trust_code=trust_code), folder)
        experiments.append(with_images(experiment, np.concatenate([experiment.split.labeled, experiment.split.scored])))

    runs: list[RunMeasures] = []
    with progress("measuring", len(folders), "runs") as bar:
        for folder, experiment in zip(folders, experiments, strict=True):
            device = hardware.best_device(experiment.settings.device)
            subject = Subject(folder, experiment, load_as_trained(device, folder, trust_code))
            runs.append(read(subject, request))
            _store(runs[-1], request)
            if pictures:
                name = "surface.png" if len(folders) == 1 else f"surface-{len(runs)}.png"
                try:
                    with measuring():
                        draw_surfaces(subject, request.images, pictures / name, trust_code)
                except Unmeasurable as error:
                    warn(f"The loss surface of {folder.path} is left out: {error}.")
            bar.advance()
    compare_seeds(runs, request.names)
    correlations = rank_correlations(runs)
    if pictures:
        if correlations:
            draw_against_gap(runs, correlations, pictures / "against-gap.png")
        note(f"The pictures are in {pictures}")
    return FORMATS[form](runs, correlations)


def _store(run: RunMeasures, request: Request) -> None:
    """Stores a run's own measures for `lowland report`, and not those across seeds, which depend on other runs."""
    measured = {
        name: Measured(value=value, images=request.images, probes=request.probes)
        for name in TITLES
        if (value := run.overall(name)) is not None
    }
    try:
        RunFolder(run.path).add_measures(measured)
    except OSError as error:
        warn(f"Cannot write to {run.path} ({error.strerror}), so reports will not have these measures.")


def _finished_runs(roots: list[Path]) -> list[RunFolder]:
    found: dict[Path, RunFolder] = {}
    for root in roots:
        below = map(RunFolder, folders_below(root))
        if not (runs := [folder for folder in below if folder.config.exists() and folder.result.exists()]):
            RunFolder(root).require_model()
        found |= {folder.path.resolve(): folder for folder in runs or [RunFolder(root)]}
    if not found:
        raise InputError("Name the folder of a finished run, or one that has runs below it.")
    return list(found.values())
