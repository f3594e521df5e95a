"""Wide residual networks (Zagoruyko and Komodakis, arXiv 1605.07146).

With a `leak`, they start as FixMatch's do. Without, they are the IAM authors', whose weights start by their fan-in.
That matters to IAM, since ρ is an absolute length.
"""

from collections import OrderedDict

from torch import Tensor, nn

from lowland.common.utils.errors import InputError


def _activation(channels: int, leak: float) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(leak, inplace=True))


def _convolution(inputs: int, outputs: int, kernel: int, leak: float, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, a=leak, mode="fan_out" if leak else "fan_in")
    return layer


def _head(inputs: int, classes: int, leak: float) -> nn.Linear:
    layer = nn.Linear(inputs, classes)
    if leak:
        nn.init.xavier_normal_(layer.weight)
    else:
        nn.init.kaiming_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    """A pre-activation residual block."""

    def __init__(self, inputs: int, outputs: int, stride: int, leak: float) -> None:
        super().__init__()
        self.activate = _activation(inputs, leak)
        self.residual = nn.Sequential(
            _convolution(inputs, outputs, 3, leak, stride),
            _activation(outputs, leak),
            _convolution(outputs, outputs, 3, leak),
        )
        self.project = _convolution(inputs, outputs, 1, leak, stride) if inputs != outputs else None

    def forward(self, features: Tensor) -> Tensor:
        active = self.activate(features)
        return self.residual(active) + (self.project(active) if self.project else features)


def wide_resnet(num_classes: int, in_chans: int, depth: int, width: int, dropout: float, leak: float) -> nn.Sequential:
    """Three stages at a depth of 6n + 4, or four stages, for larger images, at a depth of 8n + 5."""
    stages = 4 if depth % 2 else 3
    per_stage, rest = divmod(depth - stages - 1, 2 * stages)
    if rest or per_stage < 1:
        raise InputError(f"model.name: a wide ResNet's depth is 6n + 4 (16, 28) or 8n + 5 (37), not {depth}.")
    blocks, channels = [], 16
    for stage in range(stages):
        for index in range(per_stage):
            outputs = 16 * width * 2**stage
            blocks.append(Block(channels, outputs, stride=2 if stage and not index else 1, leak=leak))
            channels = outputs
    return nn.Sequential(
        OrderedDict(
            stem=_convolution(in_chans, 16, 3, leak),
            blocks=nn.Sequential(*blocks),
            pool=nn.Sequential(_activation(channels, leak), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout)),
            head=_head(channels, num_classes, leak),
        )
    )
