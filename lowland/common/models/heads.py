"""A model's head: the linear layer whose output is the logits."""

from torch import nn

from lowland.common.models.freezing import copy_model
from lowland.common.models.running import dry_run
from lowland.common.utils.errors import InputError


def find_head(model: nn.Module, image_shape: tuple[int, int, int], needed_by: str, with_bias: bool = False) -> str:
    """Its name among the model's modules."""
    logits, outputs = dry_run(model, image_shape)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and outputs.get(layer) is logits:
            if with_bias and layer.bias is None:
                raise InputError(f"{needed_by} fits a linear head with a bias. Give the model's head one, or drop it.")
            return name
    raise InputError(f"{needed_by} needs a model whose last step is an nn.Linear. Drop it, or change model.name.")


def with_head(model: nn.Module, name: str, head: nn.Module) -> nn.Module:
    """A copy of the model. With `nn.Identity`, it puts out its features."""
    copy = copy_model(model)
    copy.set_submodule(name, head)
    return copy
