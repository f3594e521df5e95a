"""Ways to train few weights of a frozen model.

LoRA (Hu et al., arXiv 2106.09685): a frozen W acts as W + B A, and only the thin A and B train.
Deep visual prompt tuning (Jia et al., arXiv 2203.12119) adds learned tokens to timm's vision transformers.
"""

import math

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lowland.utils.messages import InputError

ATTENTION = {"qkv", "in_proj_weight", "q", "kv", "v", "q_proj", "v_proj", "query", "value"}
"""What attention's input projections are called, in timm, torch and transformers."""


class LowRankUpdate(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        self.a = nn.Parameter(nn.init.kaiming_uniform_(weight.new_empty(rank, weight[0].numel()), a=math.sqrt(5)))
        self.b = nn.Parameter(weight.new_zeros(len(weight), rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.b @ self.a).view(weight.shape)


def adapted_weights(model: nn.Module, head: str) -> list[str]:
    """Attention's input projections or, in a model that has none, every kernel but the head's."""
    kernels = [
        f"{name}.{own}"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.MultiheadAttention) and name != head
        for own, weight in layer.named_parameters(recurse=False)
        if own.endswith("weight") and weight.ndim > 1
    ]
    return [name for name in kernels if name.removesuffix(".weight").split(".")[-1] in ATTENTION] or kernels


def add_lora(model: nn.Module, head: str, rank: int) -> None:
    """As a parametrization, since some models read a layer's weight and never call the layer."""
    for name in adapted_weights(model, head):
        layer, _, own = name.rpartition(".")
        update = LowRankUpdate(model.get_parameter(name).requires_grad_(False), rank)
        parametrize.register_parametrization(model.get_submodule(layer), own, update)


@torch.no_grad()
def merged(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state of a model with LoRA, as that of the plain model that gives the same outputs."""
    plain = dict(weights)
    for name in weights:
        if ".parametrizations." in name and name.endswith(".0.a"):
            prefix = name.removesuffix(".0.a")
            weight, a, b = (plain.pop(f"{prefix}.{part}").cpu() for part in ("original", "0.a", "0.b"))
            plain[prefix.replace(".parametrizations.", ".")] = weight + (b @ a).view(weight.shape)
    return plain


class Prompted(nn.Module):
    """A transformer block that also attends to learned tokens of its own."""

    def __init__(self, block: nn.Module, prompts: Tensor) -> None:
        super().__init__()
        self.block = block
        self.prompts = nn.Parameter(prompts)

    def forward(self, tokens: Tensor) -> Tensor:
        prompts = self.prompts.to(tokens.dtype).expand(len(tokens), -1, -1)
        return self.block(torch.cat([tokens, prompts], dim=1))[:, : tokens.shape[1]]


def add_prompts(model: nn.Module, count: int) -> None:
    """Gives each block `count` tokens, and freezes everything else but the head."""
    if not isinstance(model, VisionTransformer):
        raise InputError("model.prompts needs one of timm's vit_* models. Choose one, or set model.prompts=0.")
    model.requires_grad_(False)
    model.head.requires_grad_(True)
    bound = math.sqrt(6 / (3 * math.prod(model.patch_embed.patch_size) + model.embed_dim))  # as for a patch's token
    model.blocks = nn.Sequential(
        *(Prompted(block, torch.empty(count, model.embed_dim).uniform_(-bound, bound)) for block in model.blocks)
    )
