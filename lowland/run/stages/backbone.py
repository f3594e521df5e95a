"""The backbone as it is before a head is fitted or a step is taken."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lowland.common.run_settings import RunSettings
from lowland.data.preprocessing import Size
from lowland.models.backbone import Backbone
from lowland.models.build import Blueprint, build_backbone
from lowland.models.layers import has_added_head
from lowland.models.settings import ModelSettings
from lowland.run.experiment import Experiment, Recipe
from lowland.run.folder.run_folder import RunFolder, SavedModel
from lowland.utils import hardware
from lowland.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.utils.messages import InputError, warn
from lowland.utils.randomness import seed_for, seeded

PROBED_VALUES = 64
FROZEN_REFINER_SIZE = 224


def first_backbone(
    experiment: Experiment,
    device: torch.device,
    distributed: DistributedContext = SINGLE_PROCESS,
    checkpoint: dict[str, Any] | None = None,
) -> Backbone:
    """Builds the run's own backbone. With a `checkpoint`, it has the shape that the run began with."""
    model, size, stored = experiment.settings.model, experiment.settings.data.size, checkpoint or {}
    blueprint = _blueprint(experiment, model, experiment.table.channels, stored.get("image_size"))
    if stored and not model.frozen:  # the checkpoint has all the weights, so the run it started from may be gone
        linear_head = bool(_head_needed_by(experiment)) or has_added_head(stored["step"]["model"]["weights"])
        blueprint = replace(blueprint, settings=model.model_copy(update={"start_from": None}), linear_head=linear_head)
    backbone = distributed.local_main_first(partial(_built, experiment.settings, blueprint, "model", device))
    if (used := backbone.preprocessing.size) != size:
        written = used if isinstance(used, int) else list(used)
        warn(f"Using data.image_size={written}, the nearest that the model's patches fill.")
    if needed_by := _head_needed_by(experiment):
        backbone.require_head(needed_by, experiment.fits_head or model.frozen or not experiment.objective.uses_labels)
    if checkpoint and model.frozen and checkpoint["trunk"] != backbone.fingerprint:
        raise changed_weights(f"'{model.name}'")
    return backbone


def changed_weights(of_what: str) -> InputError:
    return InputError(
        f"The weights of {of_what} are not those that this run started with. "
        "Put them back, or choose another folder with --out."
    )


def embedder(recipe: Recipe, channels: int) -> Backbone:
    """Builds the backbone that a run would embed with, before there are classes. That run then finds the features."""
    settings, model = recipe.settings, recipe.settings.model
    blueprint = Blueprint(model, 2, channels, settings.data.size, settings.data.resize, linear_head=True)
    backbone = _built(settings, blueprint, "model", hardware.best_device(settings.device))
    backbone.require_head("Choosing images to label")
    return backbone


def refiner_backbone(
    experiment: Experiment, own: Backbone, name: str | None, distributed: DistributedContext
) -> Backbone:
    """Builds a second backbone for the same images as the run's `own`. With no `name`, it has the same architecture."""
    model = own.settings.named(name)
    images = own.preprocessing
    blueprint = replace(_blueprint(experiment, model, images.channels, images.size), resize=images.resize)
    backbone = distributed.local_main_first(partial(_built, experiment.settings, blueprint, "refiner", own.device))
    if backbone.preprocessing.channels != images.channels:
        raise InputError(f"The refiner '{name}' takes images in other colors than the model does. Choose another.")
    if model.fit_head:
        backbone.require_head("model.fit_head", with_bias=True)
    return backbone


def frozen_refiner_backbone(
    experiment: Experiment, own: Backbone, name: str | None, distributed: DistributedContext
) -> Backbone:
    """Builds a backbone that only embeds. A named one is pretrained, and sees the images at 224 pixels."""
    model = experiment.settings.model.named(name)  # `own` has lost its `start_from` on a resume
    keys = {"frozen": True, "fit_head": model.fit_head or "probe", "lora": 0, "dropout": 0.0, "drop_path": 0.0}
    keys["prompts"] = model.prompts if model.start_from else 0
    model = model.model_copy(update=keys | ({"pretrained": True} if name else {}))
    size = FROZEN_REFINER_SIZE if name else own.preprocessing.size
    blueprint = _blueprint(experiment, model, experiment.table.channels, size)
    blueprint = replace(blueprint, resize=own.preprocessing.resize, keeps_size=not name)
    try:
        backbone = distributed.local_main_first(partial(_built, experiment.settings, blueprint, "refiner", own.device))
        backbone.require_head("it", with_bias=True)
    except InputError as error:
        raise InputError(
            f"sft.frozen cannot embed with '{model.name}'. Choose another sft.model, which is pretrained and takes "
            f"{FROZEN_REFINER_SIZE} pixels, or set sft.frozen=false. The cause: {error}"
        ) from error
    return backbone


def _blueprint(experiment: Experiment, model: ModelSettings, channels: int, exact_size: Size | None) -> Blueprint:
    settings, classes = experiment.settings, len(experiment.table.classes)
    linear_head = bool(_head_needed_by(experiment) or settings.model.start_from)
    size, resize, passed = exact_size or settings.data.size, settings.data.resize, experiment.recipe.passed
    is_benchmark = experiment.table.is_benchmark
    return Blueprint(model, classes, channels, size, resize, is_benchmark, bool(exact_size), linear_head, passed=passed)


def _built(settings: RunSettings, blueprint: Blueprint, purpose: str, device: torch.device) -> Backbone:
    with seeded(seed_for(settings.seed, purpose)):
        backbone = build_backbone(blueprint)
    if start_from := blueprint.settings.start_from:
        start = RunFolder(Path(start_from))
        try:
            start.require_model()
            saved = start.read_model()
            _take_trunk(backbone, saved, start)
        except InputError as error:
            raise InputError(f"model.start_from: {error}") from error
        if blueprint.resize == "auto":
            as_trained = replace(backbone.preprocessing, resize=saved.preprocessing.resize)
            backbone = replace(backbone, preprocessing=as_trained)
    if blueprint.settings.may_change:
        probe = backbone.probe()[:PROBED_VALUES].tolist()
        if backbone.encode_texts:
            probe += backbone.encode_texts(["a photo"])[0, :PROBED_VALUES].tolist()
        backbone = replace(backbone, first_probe=probe)
    backbone.model.to(device)
    return replace(backbone, precision=settings.precision_on(device, backbone.model))


def _head_needed_by(experiment: Experiment) -> str | None:
    """Returns the key that needs the model's last step to be a linear layer, if any does."""
    settings = experiment.settings
    if experiment.method.declaring("needs_features") or not experiment.objective.uses_labels:
        return f"method={settings.method}"
    return settings.model.head_needed_by or ("optimizer.head_only" if settings.optimizer.head_only else None)


def _take_trunk(backbone: Backbone, saved: SavedModel, start: RunFolder) -> None:
    """Loads all weights but the head's from a finished run."""
    backbone.require_head("it")
    stored, own = (
        {name: tensor for name, tensor in state.items() if not name.startswith(f"{backbone.head}.")}
        for state in (saved.weights, backbone.model.state_dict())
    )
    for name in own | stored:
        if name not in own or name not in stored or own[name].shape != stored[name].shape:
            raise InputError(
                f"the model of {start.path} differs from this one at '{name}'. "
                "Give both the same model.name, and images with as many channels."
            )
    backbone.model.load_state_dict(stored, strict=False)
