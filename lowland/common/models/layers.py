"""Reads the outputs of a model's layers, with forward hooks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowland.common.utils.errors import InputError, suggest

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
