"""Small networks that train on a CPU."""

from torch import nn

STEM_CHANNELS = 24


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
