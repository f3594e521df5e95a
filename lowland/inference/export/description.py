"""What an export tells its user about the images that it takes."""

from collections.abc import Sequence

from lowland.common.data.decoding import WHITE
from lowland.inference.classifier import Classifier

INTERPOLATION = {"squash": "bilinear", "crop": "bicubic", "pad": "bicubic"}


def pixel_range(model: Classifier) -> Sequence[float]:
    """Returns the values of black and white in an image of over 8 bits."""
    return model.pixel_range or (0, WHITE)
