"""The memory and time of `model.fit_head=propagate` on made-up features: `python scripts/head_memory.py 100000`."""

import resource
import sys
import time

import torch

from lowland.common.features.graph import smoothed_features
from lowland.common.features.heads import propagated_head

CLASSES, WIDTH, LABELS = 10, 384, 40


def fit(rows: int) -> None:
    labels = torch.arange(rows) % CLASSES
    features = torch.randn(rows, WIDTH).add_(torch.randn(CLASSES, WIDTH)[labels], alpha=0.3)
    propagated_head(
        features, smoothed_features(features, CLASSES), labels.where(torch.arange(rows) < LABELS, -1), CLASSES
    )


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main() -> None:
    torch.manual_seed(0)
    fit(2 * LABELS)  # so that the libraries are loaded
    before, started = peak_megabytes(), time.monotonic()
    fit(int(sys.argv[1]))
    peak, seconds = peak_megabytes(), time.monotonic() - started
    print(f"{peak:,.0f} MB at the peak, of which {peak - before:,.0f} MB for the fit, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
