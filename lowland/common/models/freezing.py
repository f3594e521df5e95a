"""What training leaves as it is."""

from torch import nn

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
