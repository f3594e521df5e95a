"""A model's layers: reading their outputs, freezing them, and finding or replacing the head."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lowland.utils.messages import InputError, suggest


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


class WithLinearHead(nn.Module):
    """A timm model with one linear layer in place of its own head, such as a convolution or a pair of heads."""

    def __init__(self, trunk: nn.Module, image_shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        trunk.reset_classifier(0)  # type: ignore[operator]
        self.trunk = trunk
        self.head = nn.Linear(dry_run(trunk, image_shape)[0].shape[1], classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.trunk(images))


class WithPatches(WithLinearHead):
    """A timm ViT whose head reads its usual features, and each channel's maximum over the patches of a late block.

    A small defect hardly moves the usual features, but stands out in its patch. Each half has unit length.
    """

    trunk: Any

    def __init__(self, trunk: Any, image_shape: tuple[int, int, int], classes: int) -> None:
        super().__init__(trunk, image_shape, classes)
        self.block = (3 * len(trunk.blocks) - 1) // 4
        self.widths = [self.head.in_features, trunk.embed_dim]
        self.patch_norm = nn.LayerNorm(trunk.embed_dim, elementwise_affine=False)
        self.head = nn.Linear(sum(self.widths), classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens, (patches,) = self.trunk.forward_intermediates(images, [self.block], output_fmt="NLC")
        halves = self.trunk.forward_head(tokens, pre_logits=True), self.patch_norm(patches).amax(1)
        return self.head(torch.cat([normalize(each.float()) for each in halves], 1))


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


def depths(model: nn.Module) -> dict[str, int]:
    """The head is at 0. A step down is one of timm's blocks or, in any other model, a kernel with its vectors."""
    if isinstance(model, WithLinearHead):
        own = {f"trunk.{name}": depth for name, depth in depths(model.trunk).items()}
        below = 1 - min(own.values())
        return {name: own[name] + below if name in own else 0 for name, _ in model.named_parameters()}
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        levels = group_parameters(model, model.group_matcher(coarse=False), reverse=True)  # type: ignore[operator]
    else:
        names, weights = zip(*model.named_parameters(), strict=True)
        starts = (w.ndim > 1 and not name.endswith((".0.a", ".0.b")) for name, w in zip(names, weights, strict=True))
        levels = dict(zip(names, accumulate(map(int, starts)), strict=True))
    top = max(levels.values())
    return {name: top - level for name, level in levels.items()}
