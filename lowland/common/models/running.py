"""Runs a model without changing it, and reads the outputs of its layers with forward hooks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowland.common.utils.errors import InputError, suggest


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


def dry_run(model: nn.Module, image_shape: tuple[int, ...], images: int = 2) -> tuple[Any, dict[nn.Module, Any]]:
    """The model's output for blank images, and that of each of its weighted layers."""
    outputs: dict[nn.Module, Any] = {}
    with ExitStack() as hooks, evaluating([model]):
        for layer in weighted_layers(model):
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_hook(lambda layer, _, out: outputs.update({layer: out})))
        return model(torch.zeros(images, *image_shape, device=next(model.parameters()).device)), outputs


FEATURES = "<features>"
"""In place of a layer's name, the input of the head."""


@contextmanager
def capturing(model: nn.Module, layers: Sequence[str], head: str, rows: int) -> Iterator[dict[str, Tensor]]:
    """Gives what the layers put out, by name, once the block has run the model on so many `rows`."""
    outputs: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(_layer(model, name, head).register_forward_hook(partial(_keep, outputs, name)))
        yield outputs
    for name in layers:
        if name not in outputs or outputs[name].shape[:1] != (rows,):
            raise InputError(f"The layer '{name}' does not put out one tensor with a row for each image. Read another.")


def _layer(model: nn.Module, name: str, head: str) -> nn.Module:
    if name == FEATURES and not head:
        raise InputError("A part reads the head's input, and must declare needs_features = True.")
    try:
        return model.get_submodule(head if name == FEATURES else name)
    except AttributeError:
        known = [name for name, _ in model.named_modules() if name]
        raise InputError(f"A part reads the layer '{name}', which the model lacks. {suggest(name, known)}") from None


def _keep(outputs: dict[str, Tensor], name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
    value = inputs[0] if name == FEATURES else output
    if isinstance(value, Tensor):
        # A copy, because the next layer may work in place, and so that the logits do not descend from it.
        outputs[name] = value.clone(memory_format=torch.contiguous_format)
