"""A module that a Python caller passes as the model. It travels as a pickle, since nothing else can rebuild it."""

import hashlib
import pickle
from collections import OrderedDict
from copy import deepcopy

import cloudpickle
import torch
from torch import nn

from lowland.data.preprocessing import Size, sides
from lowland.models.layers import dry_run, last_linear, weighted_layers
from lowland.utils.messages import InputError
from lowland.utils.user_code import PYTHON

_made_here: set[bytes] = set()


def pickled(model: nn.Module) -> tuple[str, bytes]:
    """Returns its name in a recipe, which tells it from a model with other layers or weights, and its pickle."""
    if not isinstance(model, nn.Module) or not list(model.parameters()):
        raise InputError("`model` must be a torch.nn.Module with weights.")
    try:
        content = cloudpickle.dumps(deepcopy(model).cpu())
    except Exception as error:  # whatever its attributes raise
        raise InputError(f"Cannot copy the model ({error}). Name a function for it in model.name.") from error
    digest = hashlib.sha256("/".join(type(layer).__name__ for layer in model.modules()).encode())
    for weight in model.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy().tobytes())
    _made_here.add(hashlib.sha256(content).digest())
    return f"{PYTHON}model_{digest.hexdigest()[:8]}", content


def was_made_here(content: bytes) -> bool:
    """Whether this process made the pickle, so that loading it runs no code but the caller's own."""
    return hashlib.sha256(content).digest() in _made_here


def passed_model(content: bytes, classes: int, channels: int, size: Size) -> tuple[nn.Module, int]:
    """Returns the module and its channels. It gets a fresh head unless it gives a logit for each class."""
    try:
        model = pickle.loads(content)
    except (ImportError, AttributeError, pickle.UnpicklingError, EOFError) as error:
        raise InputError(f"Cannot rebuild the model that was passed in Python: {error}.") from error
    first = next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    shape = (first if first in (1, 3) else channels), *sides(size)
    try:
        output, outputs = dry_run(model, shape)
    except (RuntimeError, AssertionError, ValueError):  # the caller's check says what is wrong
        return model, shape[0]
    if isinstance(output, torch.Tensor) and output.ndim == 2 and output.shape[1] != classes:
        if head := last_linear(model, output, outputs):
            model.set_submodule(head, nn.Linear(model.get_submodule(head).in_features, classes))
        else:
            whole = nn.Sequential(OrderedDict(trunk=model, head=nn.Linear(output.shape[1], classes)))
            whole.pretrained_cfg, model = getattr(model, "pretrained_cfg", {}), whole  # type: ignore[assignment]
    if not any(weight.requires_grad for weight in model.parameters()):
        weighted_layers(model)[-1].requires_grad_()
    return model, shape[0]
