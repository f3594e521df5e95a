"""Builds the backbone that a recipe names: one of ours, a timm or CLIP model, a user's function or a passed module."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import torch
from torch import nn

from lowland.data.preprocessing import Preprocessing, Resize, Size, sides
from lowland.models.adapters import adapted_weights
from lowland.models.backbone import Backbone, paired
from lowland.models.cnn import mnist_cnn, small_cnn, strided_cnn, wide_resnet
from lowland.models.layers import (
    WithLinearHead,
    WithPatches,
    dry_run,
    freeze_batchnorm,
    freeze_first_layers,
    last_linear,
)
from lowland.models.passed_model import passed_model
from lowland.models.settings import OPEN_CLIP, ModelSettings
from lowland.utils.messages import InputError
from lowland.utils.user_code import PYTHON, REFERENCE, Passed, import_reference, passed_object

CROP_MODES: dict[str, Resize] = {"center": "crop", "border": "pad", "squash": "squash"}
"""Our name for each of timm's ways to resize."""


@dataclass(frozen=True)
class Blueprint:
    """All that a backbone is built from."""

    settings: ModelSettings
    classes: int
    channels: int
    """The images' channels. A pretrained or passed model keeps its own number."""
    size: Size
    resize: Resize | Literal["auto"] = "auto"
    is_benchmark: bool = False
    """Whether `auto` resizes as the weights were trained, so that figures compare. Other images are seen whole."""
    keeps_size: bool = False
    """Whether `size` stays as it is, where it would be rounded to whole patches."""
    linear_head: bool = False
    """Whether a timm model gets a linear head if its own is another."""
    timm_args: dict[str, Any] = field(default_factory=dict)
    """What timm builds the model from, in place of the model's repository."""
    passed: Passed = field(default_factory=dict)

    def backbone(self, model: nn.Module) -> Backbone:
        """Pairs a model with the normalization that it asks for, or else with images from -1 to 1."""
        published = getattr(model, "pretrained_cfg", {})
        mean, std = (tuple(published.get(key, ())) for key in ("mean", "std"))
        if not len(mean) == len(std) == self.channels:
            mean = std = (0.5,) * self.channels
        as_trained = self.is_benchmark and not self.settings.starts_random
        usual = CROP_MODES.get(published.get("crop_mode", "") if as_trained else "", "squash")
        resize = usual if self.resize == "auto" else self.resize
        return Backbone(model, Preprocessing(self.size, mean, std, resize), self.settings)


def build_backbone(blueprint: Blueprint) -> Backbone:
    """Builds a backbone on the CPU, in training mode, and with the weights frozen that are not to train."""
    settings = blueprint.settings
    if settings.second:
        return _pair(blueprint, settings.second)
    if settings.is_user_code and settings.dropout:
        raise InputError(f"model.dropout cannot reach into '{settings.name}'. Set it to 0, and add dropout there.")
    pattern = next(pattern for pattern in FAMILIES if re.fullmatch(pattern, settings.name, re.DOTALL))
    backbone = FAMILIES[pattern](blueprint)
    if settings.drop_path and not backbone.timm_args:
        raise InputError(f"model.drop_path is for timm's models, which '{settings.name}' is not. Set it to 0.")
    backbone = replace(backbone, head=_checked_head(backbone, blueprint.classes))

    needs_linear = backbone.timm_args and (blueprint.linear_head or settings.head_needed_by)
    if _reads_patches(backbone):
        model = WithPatches(backbone.model, backbone.preprocessing.shape, blueprint.classes)
        backbone = replace(backbone, model=model, head="head")
    elif needs_linear and (not backbone.head or backbone.linear.bias is None):
        with_head = WithLinearHead(backbone.model, backbone.preprocessing.shape, blueprint.classes)
        backbone = replace(backbone, model=with_head, head="head")
    _freeze(backbone)
    if not settings.is_user_code:  # where `Tensor.view` is common, and fails on this layout
        backbone.model.to(memory_format=torch.channels_last)
    backbone.model.train()
    if settings.freeze_batchnorm:
        freeze_batchnorm(backbone.model)
    return backbone


def _reads_patches(backbone: Backbone) -> bool:
    settings = backbone.settings
    if not (settings.patches and settings.frozen and backbone.timm_args) or settings.start_from:
        return False
    from timm.models import VisionTransformer

    return type(backbone.model) is VisionTransformer


def _pair(blueprint: Blueprint, second_name: str) -> Backbone:
    settings, members = blueprint.settings, list[Backbone]()
    alone = settings.model_copy(update={"second": None}), settings.named(second_name)
    for own, stored in zip(alone, blueprint.timm_args.get("members", [{}, {}]), strict=True):
        member = build_backbone(replace(blueprint, settings=own, timm_args=stored.get("timm", {})))
        images = member.preprocessing
        if stored:
            images = replace(images, mean=tuple(stored["mean"]), std=tuple(stored["std"]))
        members.append(replace(member, preprocessing=images))
        blueprint = replace(blueprint, size=images.size, keeps_size=True, resize=images.resize)
    return paired(members[0], members[1], settings, blueprint.classes)


def _wide_resnet(blueprint: Blueprint) -> Backbone:
    _, depth, width, *relu = _without_weights(blueprint.settings).split("-")
    shape = blueprint.classes, blueprint.channels, int(depth), int(width)
    return blueprint.backbone(wide_resnet(*shape, blueprint.settings.dropout, leak=0 if relu else 0.1))


def _cnn(blueprint: Blueprint) -> Backbone:
    family, _, width = _without_weights(blueprint.settings).rpartition("-")
    build = small_cnn if family == "cnn" else strided_cnn
    return blueprint.backbone(build(blueprint.classes, blueprint.channels, int(width), blueprint.settings.dropout))


def _mnist_cnn(blueprint: Blueprint) -> Backbone:
    _without_weights(blueprint.settings)
    backbone = blueprint.backbone(mnist_cnn(blueprint.classes, blueprint.channels, blueprint.settings.dropout))
    from_0_to_1 = replace(backbone.preprocessing, mean=(0.0,) * blueprint.channels, std=(1.0,) * blueprint.channels)
    return replace(backbone, preprocessing=from_0_to_1)


def _without_weights(settings: ModelSettings) -> str:
    """Returns the name of one of our models, unless the recipe asks for pretrained weights, which none has."""
    if settings.pretrained:
        raise InputError(f"'{settings.name}' has no pretrained weights. Set model.pretrained=false.")
    return settings.name


def _passed_module(blueprint: Blueprint) -> Backbone:
    pickle = passed_object(blueprint.settings.name, blueprint.passed)
    model, channels = passed_model(pickle, blueprint.classes, blueprint.channels, blueprint.size)
    return replace(blueprint, channels=channels).backbone(model)


def _user_function(blueprint: Blueprint) -> Backbone:
    name = blueprint.settings.name
    try:
        model = import_reference(name)(blueprint.classes, blueprint.channels)
    except (ImportError, AttributeError, TypeError) as error:
        raise InputError(
            f"Cannot build model '{name}': {error}. It must name a function(num_classes, in_chans) "
            "in a module that is installed or in the working directory."
        ) from error
    if not isinstance(model, nn.Module) or not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(f"'{name}' must return a torch.nn.Module with trainable weights.")
    return blueprint.backbone(model.cpu())


def _timm(blueprint: Blueprint) -> Backbone:
    from lowland.models.timm_models import timm_model  # timm takes seconds to import

    model = timm_model(blueprint.settings, blueprint.classes, blueprint.channels, blueprint.size, blueprint.timm_args)
    if not blueprint.keeps_size and (size := _whole_patches(model, blueprint.size)) != blueprint.size:
        return _timm(replace(blueprint, size=size, keeps_size=True))
    channels = model.timm_args["model_args"]["in_chans"]  # type: ignore[index]
    return replace(blueprint, channels=channels).backbone(model)  # type: ignore[arg-type]


def _open_clip(blueprint: Blueprint) -> Backbone:
    if blueprint.timm_args:  # a saved model, which has all its weights
        return _timm(blueprint)
    from lowland.models.clip import Clip  # open_clip takes seconds to import

    clip, untrained = Clip(blueprint.settings.name), blueprint.settings.model_copy(update={"pretrained": False})
    empty = _timm(replace(blueprint, settings=untrained, channels=3, timm_args=clip.timm_args()))
    clip.move_image_encoder(empty.model)
    cast(dict[str, Any], empty.model.pretrained_cfg).update(clip.preprocessing)
    backbone = replace(blueprint, channels=3, size=empty.preprocessing.size).backbone(empty.model)
    return replace(backbone, encode_texts=clip.encode, reads_only_english=clip.reads_only_english)


FAMILIES: dict[str, Callable[[Blueprint], Backbone]] = {
    r"wrn-\d+-[1-9]\d*(-relu)?": _wide_resnet,
    r"(strided-)?cnn-[1-9]\d*": _cnn,
    "mnist-cnn": _mnist_cnn,
    f"{OPEN_CLIP}.*": _open_clip,
    f"{PYTHON}.*": _passed_module,
    REFERENCE: _user_function,
    ".*": _timm,
}
"""What builds a backbone, by the first pattern that its name matches."""


def _whole_patches(model: nn.Module, size: Size) -> Size:
    """Returns the nearest size of which the model's patches leave no pixel out."""
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", 1)
    height, width = (max(1, round(side / by)) * by for side, by in zip(sides(size), sides(patch), strict=True))
    return height if isinstance(size, int) and height == width else (height, width)


def _freeze(backbone: Backbone) -> None:
    model, settings = backbone.model, backbone.settings
    freeze_first_layers(model, settings.freeze_share)
    if settings.prompts:
        from lowland.models.adapters import add_prompts

        add_prompts(model, settings.prompts)
    if settings.frozen or settings.lora:
        backbone.require_head("model.frozen" if settings.frozen else "model.lora")
        adapted = adapted_weights(model, backbone.head) if settings.lora else []
        for name, weight in model.named_parameters():
            weight.requires_grad_(name in adapted or name.rpartition(".")[0] == backbone.head)


def _checked_head(backbone: Backbone, classes: int) -> str:
    """Returns the name of the model's head, once a dry run has given a logit for each class."""
    name, shape, images = backbone.settings.name, backbone.preprocessing.shape, backbone.settings.trial_batch
    try:
        logits, outputs = dry_run(backbone.model, shape, images)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"Model '{name}' cannot take a batch of shape {[images, *shape]}. Check data.image_size. It said: {error}"
        ) from error
    if not isinstance(logits, torch.Tensor) or logits.shape != (images, classes):
        found = list(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise InputError(f"Model '{name}' must return logits of shape {[images, classes]}, but returned {found}.")
    return last_linear(backbone.model, logits, outputs)
