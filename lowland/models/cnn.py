"""Wide residual networks (Zagoruyko and Komodakis, arXiv 1605.07146), and small networks that train on a CPU.

With a `leak`, they start as FixMatch's do. Without, they are the IAM authors', whose weights start by their fan-in.
That matters to IAM, since ρ is an absolute length.
"""

from collections import OrderedDict

from torch import Tensor, nn

from lowland.utils.messages import InputError

STEM_CHANNELS = 24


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


def small_cnn(num_classes: int, in_chans: int, width: int, dropout: float) -> nn.Sequential:
    """Five 3x3 convolutions of 1, 2, 4, 4 and 4 times `width` channels."""
    layers: list[nn.Module] = []
    for multiple, pools in ((1, True), (2, True), (4, False), (4, True), (4, False)):
        layers.append(nn.Conv2d(in_chans, multiple * width, 3, padding=1, bias=False))
        if pools:  # before BatchNorm and ReLU, which then touch a quarter of the pixels
            layers.append(nn.MaxPool2d(2))
        in_chans = multiple * width
        layers += [nn.BatchNorm2d(in_chans), nn.ReLU(inplace=True)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(in_chans, num_classes)]
    return nn.Sequential(*layers, *head)


def strided_cnn(num_classes: int, in_chans: int, width: int, dropout: float) -> nn.Sequential:
    """A 4x4 stem of stride 2, and then three pairs of 3x3 convolutions of 1, 2 and 4 times `width` channels."""

    def activation(channels: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]

    layers = [nn.Conv2d(in_chans, STEM_CHANNELS, 4, stride=2, padding=1, bias=False), *activation(STEM_CHANNELS)]
    inputs = STEM_CHANNELS
    for outputs in (width, 2 * width, 4 * width):
        # Rounding up lets small images through all three stages.
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True)]
        layers += [*activation(outputs), nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), *activation(outputs)]
        inputs = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(inputs, num_classes)]
    return nn.Sequential(*layers, *head)


def mnist_cnn(num_classes: int, in_chans: int, dropout: float) -> nn.Sequential:
    """DomainBed's network for its MNIST sets: four 3x3 convolutions, each followed by ReLU and GroupNorm."""
    layers: list[nn.Module] = []
    for width, stride in ((64, 1), (128, 2), (128, 1), (128, 1)):
        layers += [nn.Conv2d(in_chans, width, 3, stride, padding=1), nn.ReLU(inplace=True), nn.GroupNorm(8, width)]
        in_chans = width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(in_chans, num_classes)]
    return nn.Sequential(*layers, *head)
