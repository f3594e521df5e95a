"""Runs the linear layers of a frozen vision transformer in 8-bit integers, on an x86 CPU.

A transformer's activations have a few huge channels, beside which 8 bits would lose all others. A Hadamard matrix
spreads those over many channels, and its inverse goes into the weights (Ashkboos et al., arXiv 2404.00456). Each token
has a scale of its own, so an image's features do not depend on its batch, and no image is needed for calibration.
"""

from functools import reduce

import torch
from torch import Tensor, nn

BLOCK = 32
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 5) / BLOCK**0.5
LARGEST, ZERO = 127, 128


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        # Without VNNI, the sum of two products must fit into 16 bits.
        largest = LARGEST if torch.cpu.get_capabilities().get("avx512_vnni") else LARGEST // 2
        weight = _rotated(layer.weight.detach())
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / largest
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.packed = torch.ops.onednn.qlinear_prepack((weight / self.scales[:, None]).round().to(torch.int8), None)
        self.bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def forward(self, tokens: Tensor) -> Tensor:
        rows = _rotated(tokens)
        scales = torch.maximum(rows.amax(1), -rows.amin(1)).clamp(min=1e-12)[:, None] / LARGEST
        # oneDNN has fast kernels only for unsigned inputs, and torch a fast cast only to signed ones.
        levels = rows.mul_(1 / scales).round_().to(torch.int8).view(torch.uint8).add_(ZERO)
        weight, output = (self.packed, self.scales, self.zeros), (1.0, 0, torch.float32)
        products = torch.ops.onednn.qlinear_pointwise(levels, 1.0, ZERO, *weight, None, *output, "none", [], "")
        return torch.addcmul(self.bias, products, scales, out=products).view(*tokens.shape[:-1], -1)


def _rotated(values: Tensor) -> Tensor:
    """Returns the values as [rows, channels], with each block of channels turned by the Hadamard matrix."""
    return (values.reshape(-1, BLOCK) @ HADAMARD).view(-1, values.shape[-1])


def quantizable_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Returns the linear layers in the blocks of timm's plain ViT, by name. Other models read such layers' weights."""
    if not any(type(module).__module__.startswith("timm.") for module in model.modules()):  # timm is slow to import
        return {}
    from timm.models.vision_transformer import Block

    return {
        name: layer
        for prefix, block in model.named_modules()
        if type(block) is Block
        for name, layer in block.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear) and not layer.in_features % BLOCK
    }


def quantize(model: nn.Module) -> None:
    for name, layer in quantizable_layers(model).items():
        model.set_submodule(name, Int8Linear(layer))
