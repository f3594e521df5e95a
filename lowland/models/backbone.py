"""A model, with all that the rest of Lowland needs to know of it, and two frozen ones under one head."""

import hashlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from lowland.data.preprocessing import Preprocessing
from lowland.models.int8 import quantize
from lowland.models.layers import FEATURES, WithLinearHead, WithPatches, capturing, copy_model, evaluating, with_head
from lowland.models.settings import ModelSettings
from lowland.utils.hardware import Precision, at_least_fp32, autocast
from lowland.utils.messages import InputError

INT8_BATCH = 8  # so that a layer's activations stay in the cache


@dataclass(frozen=True)
class Backbone:
    """The model is as a run saves it: without LoRA, and with a head that puts out a logit for each class."""

    model: nn.Module
    preprocessing: Preprocessing
    settings: ModelSettings
    head: str = ""
    """The name of the nn.Linear that puts out the logits. It is empty where the model ends otherwise."""
    precision: Precision = "fp32"
    first_probe: list[float] | None = None
    """The first values of `probe`, from before any training. Only a model whose weights or code may change has them."""
    encode_texts: Callable[[Sequence[str]], Tensor] | None = None
    """A vision-language model's text encoder. A text's logit is its inner product with an image's unit features."""
    reads_only_english: bool = False
    members: tuple["Backbone", ...] = ()
    """The two backbones that a pair is made of."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def linear(self) -> nn.Linear:
        """The layer that `head` names."""
        if not self.head:
            raise InputError(
                f"'{self.settings.name}' has no features to read, since its last step is no nn.Linear. "
                "A timm model gets one when it trains with model.fit_head=probe."
            )
        return cast(nn.Linear, self.model.get_submodule(self.head))

    @property
    def blocks(self) -> list[tuple[str, int]]:
        """The blocks of features that the head reads: each one's name, and how many features it has."""
        if isinstance(self.model, Pair):
            return self.model.blocks
        if isinstance(self.model, WithPatches):
            return list(
                zip([self.settings.name, f"the patches of {self.settings.name}"], self.model.widths, strict=True)
            )
        return [(self.settings.name, self.linear.in_features)]

    @property
    def widths(self) -> list[int]:
        return [width for _, width in self.blocks]

    @property
    def timm_args(self) -> dict[str, Any]:
        """The `architecture` and `model_args` that timm built it with, and any `projection`. Empty for other models."""
        return getattr(self.model.trunk if isinstance(self.model, WithLinearHead) else self.model, "timm_args", {})

    @property
    def fingerprint(self) -> str:
        """A hash of the preprocessing, and of every weight but the head's."""
        digest = hashlib.sha256(repr((1, self.preprocessing)).encode())  # checkpoints hold hashes of this form
        for name, weight in sorted(self.model.state_dict().items()):
            if not name.startswith(f"{self.head}."):
                digest.update(name.encode())
                digest.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]

    def features(self, images: Tensor) -> Tensor:
        """Returns the head's input [N, D], for images as `preprocessing.inputs` gives them."""
        return self.logits_and_features(images)[1]

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits and the features from one pass. A model with no linear head has features of width 0."""
        if not self.head:
            return self._run(images), images.new_empty(len(images), 0)
        if self.precision == "int8" and images.is_cpu:
            with torch.no_grad():
                features = torch.cat([self._int8_trunk(some) for some in images.split(INT8_BATCH)])
        else:
            with capturing(self.model, [FEATURES], self.head, len(images)) as outputs:
                logits = self._run(images)
            features = at_least_fp32(outputs[FEATURES])
        # A frozen model's head runs in fp32, as it does on stored features.
        return self.linear(features).detach() if self.settings.frozen else logits, features

    @cached_property
    def _int8_trunk(self) -> nn.Module:
        trunk = with_head(self.model, self.head, nn.Identity()).eval()
        quantize(trunk)
        return trunk

    def _run(self, images: Tensor) -> Tensor:
        with evaluating([self.model]), autocast(images.device, self.precision):
            return at_least_fp32(self.model(images))

    def text_features(self, words: Sequence[str]) -> Tensor:
        """Returns the rows of the zero-shot head for these words (Radford et al., arXiv 2103.00020).

        CLIP divides each image's features by their own length. A linear head cannot, so these rows are divided by a
        typical length. That changes no predicted class.
        """
        assert self.encode_texts is not None
        texts = [text.replace("{}", each.replace("_", " ")) for each in words for text in self.settings.templates]
        features = self.encode_texts(texts).unflatten(0, (len(words), -1))
        return normalize(features.mean(1)) * features.norm(dim=2).mean() / self.typical_length

    @cached_property
    def typical_length(self) -> float:
        """Of the first block of features."""
        return float(np.linalg.norm(self.probe()[: self.widths[0]]))

    def probe(self) -> np.ndarray:
        """Returns the features of one fixed picture, or else its logits. They change if the weights or the code do."""
        generator, (channels, *size) = torch.Generator().manual_seed(0), self.preprocessing.shape
        patches = interpolate(torch.randn(2, channels, 5, 5, generator=generator), size)
        images = (patches + torch.randn(patches.shape, generator=generator) / 2)[: self.settings.trial_batch]
        logits, features = replace(self, precision="fp32").logits_and_features(images.to(self.device))
        return (features if self.head else logits)[0].float().cpu().numpy()

    def require_head(self, needed_by: str, with_bias: bool = False) -> None:
        if not self.head:
            raise InputError(
                f"{needed_by} needs a model whose last step is an nn.Linear. Drop it, or change model.name."
            )
        if with_bias and self.linear.bias is None:
            raise InputError(f"{needed_by} fits a linear head with a bias. Give the model's head one, or drop it.")

    @torch.no_grad()
    def scale_logits(self, factor: float) -> None:
        for weight in self.linear.parameters():
            weight.mul_(factor)

    def take_head(self, head: nn.Linear) -> None:
        """Takes a fitted head's weights. The fitted head may have another number of classes."""
        if head.out_features != self.linear.out_features:
            self.model.set_submodule(self.head, deepcopy(head).to(self.device))
        self.linear.load_state_dict(head.state_dict())

    def with_own_head(self) -> Self:
        """Returns a frozen model's head alone, copied, for fitting and training on features."""
        return replace(self, model=nn.Sequential(deepcopy(self.linear)), head="0", members=())

    def copy(self) -> Self:
        """Returns a copy that shares the frozen weights."""
        return replace(self, model=copy_model(self.model))


def agree(probe: np.ndarray, other: np.ndarray, tolerance: float = 1e-3) -> bool:
    """Whether two probes differ by no more than rounding."""
    return probe.shape == other.shape and bool(np.linalg.norm(probe - other) <= tolerance * np.linalg.norm(other))


class Pair(nn.Module):
    """Takes images as the first backbone does. Its features are those of each, at unit length, end to end."""

    scale: Tensor
    shift: Tensor

    def __init__(self, first: Backbone, second: Backbone, classes: int) -> None:
        super().__init__()
        self.blocks = [*first.blocks, *second.blocks]
        width = first.linear.in_features + second.linear.in_features
        for each in (first, second):
            each.model.set_submodule(each.head, nn.Identity())
        self.first, self.second, self.head = first.model, second.model, nn.Linear(width, classes)
        self.timm_args = {
            "members": [
                {"timm": each.timm_args, "mean": each.preprocessing.mean, "std": each.preprocessing.std}
                for each in (first, second)
            ]
        }
        mean, std, second_mean, second_std = (
            torch.tensor(values).view(-1, 1, 1)
            for each in (first, second)
            for values in (each.preprocessing.mean, each.preprocessing.std)
        )
        self.register_buffer("scale", std / second_std)
        self.register_buffer("shift", (mean - second_mean) / second_std)

    def inputs(self, images: Tensor) -> list[Tensor]:
        """Returns the images as each backbone takes them."""
        return [images, images * self.scale + self.shift]

    @staticmethod
    def joined(features: list[Tensor]) -> Tensor:
        return torch.cat([normalize(each.float()) for each in features], 1)

    def forward(self, images: Tensor) -> Tensor:
        for_first, for_second = self.inputs(images)
        return self.head(self.joined([self.first(for_first), self.second(for_second)]))


def paired(first: Backbone, second: Backbone, settings: ModelSettings, classes: int) -> Backbone:
    if first.preprocessing.channels != second.preprocessing.channels:
        raise InputError(f"'{settings.second}' takes images in other colors than '{settings.name}'. Choose another.")
    model = Pair(first, second, classes)
    return replace(first, model=model, settings=settings, head="head", members=(first, second))
