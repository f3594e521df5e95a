"""Runs a model without changing it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def evaluating(models: list[nn.Module]) -> Iterator[None]:
    """Puts each module back in its own mode afterwards, so that frozen BatchNorm stays frozen."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def weighted_layers(model: nn.Module) -> list[nn.Module]:
    """The modules that have weights of their own, in the order of their definition."""
    return [module for module in model.modules() if list(module.parameters(recurse=False))]


def dry_run(model: nn.Module, image_shape: tuple[int, ...]) -> tuple[Any, dict[nn.Module, Any]]:
    """The model's output for two blank images, and that of each of its weighted layers."""
    outputs: dict[nn.Module, Any] = {}
    with ExitStack() as hooks, evaluating([model]):
        for layer in weighted_layers(model):
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_hook(lambda layer, _, out: outputs.update({layer: out})))
        return model(torch.zeros(2, *image_shape, device=next(model.parameters()).device)), outputs
