"""Deep visual prompt tuning (Jia et al., arXiv 2203.12119) for timm's vision transformers."""

import math

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from lowland.common.utils.errors import InputError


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
