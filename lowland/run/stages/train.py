"""Trains a backbone by the step: the whole of it, its LoRA, or a frozen one's head alone."""

from typing import Any, Literal, cast

import numpy as np
import torch
from torch import nn

from lowland.common.data.batches import Batches
from lowland.common.data.loaders import FeatureViewLoader
from lowland.common.engine.network import Network, ParallelConfig
from lowland.common.flops import CountedStep
from lowland.data.images import Rows
from lowland.models.adapters import add_lora, merged
from lowland.models.backbone import Backbone
from lowland.models.embedding import HEAD, Features, HeadOnRows, embed, head_model, model_and_inputs
from lowland.models.layers import with_head
from lowland.run.experiment import Experiment
from lowland.run.folder.journal import Journal
from lowland.run.loop import Loop
from lowland.run.selection import Outcome, Selection
from lowland.run.stages.backbone import changed_weights, first_backbone, frozen_refiner_backbone, refiner_backbone
from lowland.run.stages.head import embed_images, fit_head
from lowland.run.stages.settle import settle
from lowland.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.utils.hardware import Precision
from lowland.utils.messages import InputError
from lowland.utils.randomness import seed_for, seeded

Mode = Literal["start", "resume", "trial"]
"""What a step is built for. Only a start fits the refiner's head, and a trial embeds no image."""


def build_loop(
    experiment: Experiment,
    backbone: Backbone,
    features: Features | None,
    distributed: DistributedContext,
    checkpoint: dict[str, Any] | None = None,
) -> Loop:
    """Builds all that trains, at the state of any `checkpoint`. It writes nothing."""
    step, batches = build_step(experiment, backbone, features, distributed, "resume" if checkpoint else "start")
    _, inputs = model_and_inputs(backbone, experiment.table, features)
    loop = Loop(step, batches, Selection(experiment, step, inputs))
    if checkpoint:
        if (trunk := _refiners_trunk(step)) and trunk != checkpoint["trunk"]:
            raise changed_weights("SFT's frozen refiner")
        try:
            loop.load_state_dict(checkpoint)
        except (KeyError, ValueError, RuntimeError) as error:
            raise InputError(
                "The run's checkpoint does not fit the model and the parts as they are now "
                f"({' '.join(str(error).split()):.200}). Put their code back, or choose another folder with --out."
            ) from error
    return loop


def frozen_trunk(loop: Loop, backbone: Backbone) -> str | None:
    """Returns a hash of the weights that the loop relies on, and that its checkpoint leaves out."""
    return backbone.fingerprint if backbone.settings.frozen else _refiners_trunk(loop.step)


def _refiners_trunk(step: CountedStep) -> str | None:
    model = step.refiner and step.refiner.optimizer.network.model
    return model.trunk if isinstance(model, HeadOnRows) else None


def train(loop: Loop, backbone: Backbone, journal: Journal) -> Outcome:
    """Runs the loop, and gives the backbone the weights that it selected."""
    loop.run(journal)
    weights = merged(loop.selection.best["weights"])
    if backbone.settings.frozen:
        head_model(backbone.linear).load_state_dict(weights)
    else:
        backbone.model.load_state_dict(weights)
    return loop.outcome()


def build_step(
    experiment: Experiment,
    backbone: Backbone,
    features: Features | None,
    distributed: DistributedContext,
    mode: Mode,
) -> tuple[CountedStep, Batches]:
    """Builds the step of a settled experiment, and its batches. A frozen model's take `features` for images."""
    settings = experiment.settings
    if features and settings.model.frozen:
        loader = FeatureViewLoader(experiment.table, backbone.preprocessing, distributed, features)
        batches = experiment.trainer.batches(loader)
    else:
        batches = image_batches(experiment, backbone, distributed)

    def refiner_network(name: str | None, frozen: bool = False) -> Network:
        if frozen:
            return _frozen_refiner(experiment, backbone, name, distributed, mode)
        second = backbone if settings.model.frozen else refiner_backbone(experiment, backbone, name, distributed)
        own = experiment.with_settings(model=second.settings.model_copy(update={"find_other": False}))
        if mode == "start" and own.fits_head and not settings.model.frozen:
            fit_head(own, second, embed_images(own, second, distributed), distributed)
        return _trainable(experiment, second, "refiner", distributed)

    return experiment.trainer.step(_trainable(experiment, backbone, "model", distributed), refiner_network), batches


def image_batches(experiment: Experiment, backbone: Backbone, distributed: DistributedContext) -> Batches:
    loader = experiment.trainer.view_loader(backbone.preprocessing, distributed, gpu=backbone.device.type == "cuda")
    return experiment.trainer.batches(loader)


def trial_step(
    experiment: Experiment, device: torch.device, distributed: DistributedContext = SINGLE_PROCESS
) -> tuple[CountedStep, Batches]:
    """Builds the step with no image embedded and no head fitted, to find a recipe's faults or to time it."""
    backbone = first_backbone(experiment, device, distributed)
    features = _made_up_features(backbone, experiment.split.rows) if experiment.settings.model.frozen else None
    return build_step(settle(experiment, backbone, distributed), backbone, features, distributed, "trial")


def _made_up_features(backbone: Backbone, rows: Rows) -> Features:
    rows = np.unique(rows)
    values = torch.randn(len(rows), backbone.linear.in_features, generator=torch.Generator().manual_seed(0))
    return Features(rows, values.to(backbone.device))


def _frozen_refiner(
    experiment: Experiment, own: Backbone, name: str | None, distributed: DistributedContext, mode: Mode
) -> Network:
    """Returns a head on the cached features of the training images."""
    backbone = frozen_refiner_backbone(experiment, own, name, distributed)
    rows = frozen_refiner_rows(experiment)
    if mode == "trial":
        features = _made_up_features(backbone, rows)
    else:
        features = embed(backbone, experiment.table, rows, int(experiment.settings.workers), distributed)
    if mode == "start":  # as for a model that is fine-tuned, which leaves the validation labels alone
        model = backbone.settings.model_copy(update={"frozen": False, "find_other": False})
        fit_head(experiment.with_settings(model=model), backbone, features, distributed)
    return Network(HeadOnRows(backbone, features), parallel=ParallelConfig(distributed), head=HEAD)


def frozen_refiner_rows(experiment: Experiment) -> Rows:
    """Returns the rows that a batch may hold, or that the refiner's head is fitted to."""
    reads_pool = experiment.trainer.loads_unlabeled or experiment.settings.model.head_uses_pool
    return experiment.split.pool if reads_pool else experiment.split.labeled


def _trainable(experiment: Experiment, backbone: Backbone, purpose: str, distributed: DistributedContext) -> Network:
    """Returns the network that the step changes. It is the backbone's own model, unless that needs another form."""
    settings, seed, head = backbone.settings, seed_for(experiment.settings.seed, purpose), backbone.head
    model, shape = backbone.model, backbone.preprocessing.shape
    with seeded(seed_for(seed, "added weights")):
        if settings.frozen:
            linear = nn.Linear(backbone.linear.in_features, backbone.linear.out_features)
            if experiment.fits_head:
                linear.load_state_dict(backbone.linear.state_dict())
            model, head, shape = head_model(linear, settings.dropout), HEAD, (linear.in_features, 1, 1)
        if settings.lora:
            model = backbone.copy().model
            add_lora(model, head, settings.lora)
        if not experiment.objective.uses_labels:
            model = with_head(model, head, experiment.objective.projector(backbone.linear.in_features))
    run, processes = experiment.settings, distributed.world_size
    pieces = run.micro_batches(processes, min(each.size for each in experiment.trainer.labeled_samplers()))
    parallel = ParallelConfig(
        distributed, pieces, run.perturbation == "local", bool(run.sync_batchnorm) and processes > 1
    )
    precision = "fp32" if run.precision == "int8" else cast(Precision, run.precision)  # int8 is for embedding alone
    return Network(model.to(backbone.device), precision, bool(run.compile), parallel, head, shape, settings.pretrained)
