"""Small networks that train on a CPU."""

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


def mnist_cnn(num_classes: int, in_chans: int, dropout: float) -> nn.Sequential:
    """DomainBed's network for its MNIST sets: four 3x3 convolutions, each followed by ReLU and GroupNorm."""
    layers: list[nn.Module] = []
    for width, stride in ((64, 1), (128, 2), (128, 1), (128, 1)):
        layers += [nn.Conv2d(in_chans, width, 3, stride, padding=1), nn.ReLU(inplace=True), nn.GroupNorm(8, width)]
        in_chans = width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(in_chans, num_classes)]
    return nn.Sequential(*layers, *head)
