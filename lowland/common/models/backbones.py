"""Builds the model that a recipe names: one of ours, a timm model, or a user's function."""

import re

import torch
from torch import nn

from lowland.common.data.preprocessing import Preprocessing
from lowland.common.models.cnn import small_cnn
from lowland.common.models.freezing import freeze_batchnorm, freeze_first_layers
from lowland.common.models.running import dry_run
from lowland.common.models.settings import ModelSettings
from lowland.common.models.wide_resnet import wide_resnet
from lowland.common.utils.errors import InputError
from lowland.common.utils.user_code import import_reference


def build_model(settings: ModelSettings, classes: int, channels: int, size: int) -> tuple[nn.Module, Preprocessing]:
    """The model in training mode, on the CPU, and how it wants its images."""
    if settings.is_user_code:
        model = _user_model(settings, classes, channels)
    elif (ours := _our_model(settings, classes, channels)) is not None:
        model = ours
    else:
        from lowland.common.models.timm_models import timm_model  # timm takes seconds to import

        channels = 3 if settings.pretrained else channels
        model = timm_model(settings.name, settings.pretrained, settings.dropout, classes, channels, size)
    freeze_first_layers(model, settings.freeze_share)
    if settings.prompts:
        from lowland.common.models.prompts import add_prompts

        add_prompts(model, settings.prompts)
    if not settings.is_user_code:  # where `Tensor.view` is common, and fails on this layout
        model.to(memory_format=torch.channels_last)

    _check_logits(model, settings.name, (2, channels, size, size), classes)
    model.train()
    if settings.freeze_batchnorm:
        freeze_batchnorm(model)

    published = getattr(model, "pretrained_cfg", {}) if channels == 3 else {}
    mean, std = (tuple(published.get(key, [0.5] * channels)) for key in ("mean", "std"))
    return model, Preprocessing(size, mean, std)


def _our_model(settings: ModelSettings, classes: int, channels: int) -> nn.Module | None:
    if match := re.fullmatch(r"wrn-(\d+)-([1-9]\d*)", settings.name):
        model = wide_resnet(classes, channels, int(match[1]), int(match[2]), settings.dropout)
    elif match := re.fullmatch(r"cnn-([1-9]\d*)", settings.name):
        model = small_cnn(classes, channels, int(match[1]), settings.dropout)
    else:
        return None
    if settings.pretrained:
        raise InputError(f"'{settings.name}' has no pretrained weights. Set model.pretrained=false.")
    return model


def _user_model(settings: ModelSettings, classes: int, channels: int) -> nn.Module:
    if settings.dropout:
        raise InputError(f"model.dropout cannot reach into '{settings.name}'. Set it to 0, and add dropout there.")
    try:
        model = import_reference(settings.name)(classes, channels)
    except (ImportError, AttributeError, TypeError) as error:
        raise InputError(
            f"Cannot build model '{settings.name}': {error}. It must name a function(num_classes, in_chans) "
            "in a module that is installed or in the working directory."
        ) from error
    if not isinstance(model, nn.Module) or not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(f"'{settings.name}' must return a torch.nn.Module with trainable weights.")
    return model.cpu()


def _check_logits(model: nn.Module, name: str, shape: tuple[int, ...], classes: int) -> None:
    try:
        logits, _ = dry_run(model, shape[1:])
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"Model '{name}' cannot take a batch of shape {list(shape)}. Check data.image_size. It said: {error}"
        ) from error
    if not isinstance(logits, torch.Tensor) or logits.shape != (shape[0], classes):
        found = list(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise InputError(f"Model '{name}' must return logits of shape {[shape[0], classes]}, but returned {found}.")
