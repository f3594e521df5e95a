"""The start of a run: it reads its images, says what it will do, and writes what it starts from."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lowland.common.capture import explain_eager
from lowland.data.reading import find_images, read_table
from lowland.data.table import ImageTable
from lowland.models.backbone import Backbone
from lowland.run.experiment import Experiment, Recipe
from lowland.run.folder.journal import Journal
from lowland.run.folder.run_folder import RunFolder, StoredData
from lowland.run.stages.provenance import provenance
from lowland.run.stages.settle import warn_of_doubts
from lowland.utils import hardware
from lowland.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.utils.messages import InputError, Stopped, TrainingError, note, some
from lowland.utils.process import deferred_signals
from lowland.utils.user_code import PYTHON
from lowland.utils.yaml_text import flatten


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    device: torch.device
    distributed: DistributedContext = SINGLE_PROCESS
    table: ImageTable | None = None
    """The recipe's data, where the caller has read it already."""
    stored: StoredData | None = None
    """The images and roles of a run that has begun before."""
    checkpoint: dict[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    def seconds(self) -> float:
        """Returns how long it has taken so far, over all its starts."""
        return self.checkpoint.get("seconds", 0.0) + time.monotonic() - self.started


def read(recipe: Recipe, run: Run) -> ImageTable:
    """Returns the run's table of images: the one that it stored, or else what its sources hold."""
    data = recipe.settings.data

    def own_table() -> ImageTable:
        if run.stored:
            rows = np.concatenate([run.stored.split.rows, run.stored.table.compared])
            return find_images(run.stored.table, rows, data, recipe.passed)
        return run.table or read_table(data, recipe.passed)

    table = run.distributed.local_main_first(own_table)
    if len(set(run.distributed.run_on_all(lambda: table.fingerprint))) > 1:
        raise InputError(f"The data in {data.source} differs between nodes. Give all the same copy.")
    return table


def announce(experiment: Experiment, asked: Recipe, run: Run) -> None:
    """Says what the run will do, and warns of what is seldom meant. `asked` is its recipe before it was settled."""
    settings, split, processes = experiment.settings, experiment.split, run.distributed.world_size
    where = hardware.describe(run.device)
    if processes > 1:
        where = f"{processes} × {where}"
    work = f" for {settings.steps:,} steps in {settings.precision}" if settings.steps else ""
    if settings.model.fit_head == "text":
        work = f", from the classes' names,{work}"
    targets = some(settings.data.target_domains) or "the unlabeled ones"
    adapting = f", adapting to {targets}" if settings.data.adapt else ""
    models = " and ".join(filter(None, [settings.model.name, settings.model.second]))
    training = f"{len(split.labeled):,} labeled of {len(split.pool):,} training images"
    if settings.data.teacher:
        training = f"{len(split.pool):,} training images with the answers of {settings.data.teacher}"
    doing = f"Training {settings.method}" if settings.steps else "Fitting a head"
    note(
        f"{doing} in {run.folder.path}\n"
        f"  {training}, {len(split.val):,} for validation, {len(split.test):,} for test{adapting}\n"
        f"  {models}{work} on {where}"
    )
    explain_eager(asked.settings, asked.method, run.device)
    if run.checkpoint:
        note(f"Resuming at step {run.checkpoint['done']:,}.")
    warn_of_doubts(experiment)


@contextmanager
def open_run(
    experiment: Experiment, backbone: Backbone, run: Run, trunk: str | None, **about: Any
) -> Iterator[Journal]:
    """Writes the recipe, the images and their roles, and opens the run's journal. `about` goes into `split.json`.

    `trunk` is the hash of any frozen weights, for a resume to check.
    Within the block, a signal to end the job waits for the loop's next save, or for the run's end.
    """
    folder, distributed, settings = run.folder, run.distributed, experiment.settings
    with deferred_signals(impatient=distributed.world_size == 1) as signals:
        journal = Journal(signals)
        if distributed.is_main:
            from lowland.run.folder.tracking import FolderJournal  # TensorBoard takes a second to import

            if not run.stored:
                about = experiment.describe_data() | provenance(experiment, backbone) | about
            folder.write_config(experiment.recipe.sections())
            if settings.model.name.startswith(PYTHON):
                folder.write_pickle(experiment.recipe.passed[settings.model.name])
            if not run.stored:
                folder.write_data(experiment.table, experiment.split, about)
            built = {"trunk": trunk, "image_size": backbone.preprocessing.size}
            journal = FolderJournal(signals, folder, run.checkpoint, lambda: built | {"seconds": run.seconds()})
        with closing(journal):
            if not run.checkpoint:
                journal.recipe(flatten(experiment.recipe.sections()))
            yield journal
    if distributed.any_process(bool(signals)):  # a sweep must not go on to its next run
        raise Stopped("Stopped, but only after the run had finished. The same command resumes a sweep.", *signals[:1])


@contextmanager
def explaining_faults(experiment: Experiment, run: Run) -> Iterator[None]:
    """Turns what the machine can do to a run into one message that says how to go on."""
    settings, resume = experiment.settings, "the same command goes on from the last checkpoint"
    try:
        yield
    except torch.OutOfMemoryError as error:
        images = settings.micro_batch or settings.batch_size // run.distributed.world_size
        less = f"micro_batch={max(1, images // 2)}"
        if settings.cuda_graph:
            less = f"cuda_graph=false or {less}"
        raise TrainingError(f"The GPU ran out of memory. With {less}, {resume}.") from error
    except OSError as error:
        raise TrainingError(f"The run in {run.folder.path} stopped: {error}. Once that is mended, {resume}.") from error
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):  # torch has no class for it
            raise
        raise TrainingError(
            f"A loader worker died, as they do when memory or /dev/shm runs out. With fewer `workers`, {resume}."
        ) from error
