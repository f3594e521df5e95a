"""A model's head: the linear layer whose output is the logits."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lowland.common.models.freezing import copy_model
from lowland.common.models.running import dry_run


class WithLinearHead(nn.Module):
    """A timm model with one linear layer in place of its own head, such as a convolution or a pair of heads."""

    def __init__(self, trunk: nn.Module, image_shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        trunk.reset_classifier(0)  # type: ignore[operator]
        self.trunk = trunk
        self.head = nn.Linear(dry_run(trunk, image_shape)[0].shape[1], classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.trunk(images))


def last_linear(model: nn.Module, logits: Tensor, outputs: dict[nn.Module, Any]) -> str:
    """Returns the name of the layer that put out the logits of a `dry_run`, or nothing if it is no nn.Linear."""
    layers = model.named_modules()
    return next((name for name, layer in layers if isinstance(layer, nn.Linear) and outputs.get(layer) is logits), "")


def has_added_head(weights: Iterable[str]) -> bool:
    """Whether a model with weights of these names was a WithLinearHead."""
    return any(name.startswith("trunk.") for name in weights)


def with_head(model: nn.Module, name: str, head: nn.Module) -> nn.Module:
    """A copy of the model. With `nn.Identity`, it puts out its features."""
    copy = copy_model(model)
    copy.set_submodule(name, head)
    return copy
