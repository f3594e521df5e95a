"""Test accuracies of FixMatch with a WRN-28-2 on CIFAR-10, as other people have logged them.

Each is one run with one pass over all views, and the start of a long schedule, whose rate has hardly fallen.
"""

from typing import NamedTuple


class Curve(NamedTuple):
    source: str
    """The repository on GitHub that holds the log."""
    labels: int
    accuracy: dict[int, float]
    """In %, by step."""


LINYZ2Z, TANGYAYAN = "Linyz2Z/An-Implementation-of-MixMatch-and-FixMatch", "tangyayan/fixmatch"
CURVES = [
    Curve(LINYZ2Z, 250, {2_000: 43.2, 4_000: 52.9, 6_000: 60.5, 10_000: 71.9, 20_000: 86.0}),
    Curve(TANGYAYAN, 250, {2_000: 51.5, 4_000: 62.4, 4_600: 64.9}),
    Curve("CJL196/FixMatch", 250, {10_000: 76, 20_000: 86, 50_000: 91}),  # TorchSSL's run, read from a plot
    Curve(LINYZ2Z, 4_000, {2_000: 63.9, 4_000: 79.9, 6_000: 83.8, 10_000: 87.1, 20_000: 90.8}),
    Curve(TANGYAYAN, 4_000, {2_000: 73.7, 4_000: 82.2}),
]
