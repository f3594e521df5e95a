"""A model's head: the linear layer whose output is the logits."""

import torch
from torch import Tensor, nn

from lowland.common.errors import InputError
from lowland.common.models import evaluating


def find_head(model: nn.Module, image_shape: tuple[int, int, int], needed_by: str) -> str:
    """Its name among the model's modules."""
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    outputs: dict[str, Tensor] = {}
    hooks = [layer.register_forward_hook(lambda layer, _, out: outputs.update({names[layer]: out})) for layer in names]
    with evaluating([model]):
        logits = model(torch.zeros(2, *image_shape, device=next(model.parameters()).device))
    for hook in hooks:
        hook.remove()
    for name, output in outputs.items():
        if output is logits:
            return name
    raise InputError(f"{needed_by} needs a model whose last step is an nn.Linear. Choose another model.name.")


def passing_features(head: nn.Module, tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """Weights with which the head puts out its input after the logits. Unlike a hook, they compile as they are."""
    weight, bias = (tensors.get(f"{name}.{key}", getattr(head, key)) for key in ("weight", "bias"))
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    wider = {f"{name}.weight": torch.cat([weight, identity])}
    return wider if bias is None else wider | {f"{name}.bias": torch.cat([bias, bias.new_zeros(len(identity))])}
