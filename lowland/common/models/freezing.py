"""What training leaves as it is."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from lowland.common.models.running import weighted_layers


def freeze_first_layers(model: nn.Module, share: float) -> None:
    layers = weighted_layers(model)
    for layer in layers[: int(share * len(layers))]:
        for weight in layer.parameters(recurse=False):
            weight.requires_grad_(False)


def freeze_batchnorm(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()


def frozen_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in model.named_parameters() if not weight.requires_grad}


def copy_model(model: nn.Module) -> nn.Module:
    """Returns a copy that shares the frozen weights, so memory and a checkpoint hold them once."""
    return deepcopy(model, {id(weight): weight for weight in model.parameters() if not weight.requires_grad})


def share_frozen(model: nn.Module, source: nn.Module) -> None:
    """Makes `model` share each frozen weight of `source` that has the same values as its own."""
    theirs = frozen_weights(source)
    for name, own in frozen_weights(model).items():
        if name in theirs and torch.equal(own, theirs[name]):
            model.get_parameter(name).data = theirs[name]
