"""Mutual information regularization with an oracle (Cha et al., arXiv 2203.10789)."""

import math
from typing import Annotated, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import softplus

from lowland.common.context import Context, Counts
from lowland.common.data.batches import Batch
from lowland.common.engine.network import Network
from lowland.common.engine.passes import Pass
from lowland.common.objective import AuxiliaryLoss, Goal, Terms
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.settings import OneOf
from lowland.utils.messages import InputError, warn

LAYERS, FIRST_VARIANCE, LEAST_VARIANCE, LR_FACTOR = 5, 0.1, 1e-5, 10.0


class Miro(AuxiliaryLoss):
    """Keeps the outputs of some layers near those of the pretrained model, each channel within a learned variance."""

    static = True
    uses_labels = False
    needs_weights = ("initial",)

    weight: Annotated[NonNegativeFloat, OneOf((0.001, 0.01, 0.1, 1.0))] = 0.1
    """The weight λ of the penalty."""
    layers: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of the layers to compare. `null` takes five evenly spaced layers. In a ResNet, those are the stem and
    the stages. In a ViT, they are the patch embedding and the end of each quarter of the blocks."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if settings.model.frozen:
            return "miro holds the trunk near its start, which under model.frozen it never leaves. Drop one of the two."
        if settings.model.starts_random:
            warn("miro holds the model near its first weights, which are random. Use a pretrained model.")
        return None

    def build(self, network: Network, counts: Counts) -> tuple[nn.Module, float]:
        return Variances(network, self.layers or usual_layers(network.model)), LR_FACTOR

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        module = cast(Variances, context.module)
        pretrained = context.forward(batch.labeled, "initial").outputs(module.layers)

        def terms(logits: Tensor, *outputs: Tensor) -> Terms:
            each = zip(outputs, pretrained, module(), strict=True)
            surprises = [((now - then).square() / variance + variance.log()).mean() for now, then, variance in each]
            return {"penalty": self.weight * torch.stack(surprises).sum() / 2}

        return Goal(batch.labeled, terms, layers=module.layers)


class Variances(nn.Module):
    """A learned variance for each channel of each layer."""

    def __init__(self, network: Network, layers: list[str]) -> None:
        super().__init__()
        self.layers = layers
        start = math.log(math.expm1(FIRST_VARIANCE - LEAST_VARIANCE))
        self.raw = nn.ParameterList(torch.full(_channels(network, layer), start) for layer in layers)

    def forward(self) -> list[Tensor]:
        return [softplus(raw) + LEAST_VARIANCE for raw in self.raw]


def usual_layers(model: nn.Module) -> list[str]:
    """Picks among a timm model's stages, or else among the convolutions and linear layers before the head."""
    modules = dict(model.named_modules())
    names = [name for name, layer in modules.items() if isinstance(layer, nn.Conv2d | nn.Linear)][:-1]
    for prefix, trunk in ((f"{name}." if name else "", each) for name, each in modules.items()):
        if isinstance(stages := getattr(trunk, "feature_info", None), list):
            listed = [f"{prefix}patch_embed", *(prefix + stage["module"] for stage in stages)]
            names = [name for name in listed if name in modules] or names
            break
    if not names:
        raise InputError("miro finds no convolution or linear layer before the head. Name some in miro.layers.")
    return list(dict.fromkeys(names[round(place)] for place in np.linspace(0, len(names) - 1, LAYERS)))


def _channels(network: Network, layer: str) -> tuple[int, ...]:
    """A shape that broadcasts over all but the channels, which come last in tokens and where timm says so."""
    shape = network.shape_of(layer)
    formats = (getattr(each, "output_fmt", None) for each in network.model.modules())
    return (shape[-1],) if len(shape) < 3 or "NHWC" in formats else (shape[0], 1, 1)
