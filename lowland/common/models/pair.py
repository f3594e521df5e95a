"""Two frozen backbones side by side, under one linear head."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lowland.common.models.backbone import Backbone
from lowland.common.models.settings import ModelSettings
from lowland.common.utils.errors import InputError


class Pair(nn.Module):
    """Takes images as the first backbone does. Its features are those of each, at unit length, end to end."""

    scale: Tensor
    shift: Tensor

    def __init__(self, first: Backbone, second: Backbone, classes: int) -> None:
        super().__init__()
        self.widths = [each.linear.in_features for each in (first, second)]
        for each in (first, second):
            each.model.set_submodule(each.head, nn.Identity())
        self.first, self.second, self.head = first.model, second.model, nn.Linear(sum(self.widths), classes)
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
