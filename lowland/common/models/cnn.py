"""A small network that trains in minutes on a CPU."""

from torch import nn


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
