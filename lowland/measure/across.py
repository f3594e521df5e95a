"""What only several runs can tell."""

from itertools import permutations
from typing import NamedTuple

import torch
from scipy.stats import kendalltau

from lowland.common.curvature.landscape import Estimate
from lowland.common.methods.inconsistency import mean_kl
from lowland.measure.readings import ACROSS_SEEDS, TITLES, Readings

FEWEST_RUNS = 3


class Correlation(NamedTuple):
    tau: float
    p_value: float
    runs: int


def compare_seeds(runs: list[Readings], names: list[str]) -> None:
    """Gives each run its mean KL to, and disagreement with, its other seeds, on the test images that both have."""
    found: dict[int, list[tuple[float, float]]] = {}
    for (index, run), (_, other) in permutations(enumerate(runs), 2):
        peers = run.experiment == other.experiment and run.seed != other.seed
        if peers and (rows := run.predictions.keys() & other.predictions.keys()):
            ours, theirs = (torch.stack([each.predictions[row] for row in sorted(rows)]) for each in (run, other))
            differ = (ours.argmax(1) != theirs.argmax(1)).float().mean()
            found.setdefault(index, []).append((mean_kl(ours, theirs).item(), differ.item()))
    for index, pairs in found.items():
        for name, values in zip(ACROSS_SEEDS, zip(*pairs, strict=True), strict=True):
            if name in names:
                runs[index].whole[name] = Estimate.mean_of(list(values)) if len(values) > 1 else Estimate(values[0])


def against_gap(runs: list[Readings], name: str) -> list[tuple[Readings, float, float]]:
    """The runs that have this measure and a gap, with both."""
    return [(run, value, run.gap) for run in runs if (value := run.overall(name)) is not None and run.gap is not None]


def rank_correlations(runs: list[Readings]) -> dict[str, Correlation]:
    """Kendall's τ of each measure against the gap, the highest first."""
    correlations = {}
    for name in TITLES:
        points = against_gap(runs, name)
        values, gaps = [value for _, value, _ in points], [gap for _, _, gap in points]
        if len(points) >= FEWEST_RUNS and len(set(values)) > 1 and len(set(gaps)) > 1:
            tau, p_value = kendalltau(values, gaps)
            correlations[name] = Correlation(float(tau), float(p_value), len(points))
    return dict(sorted(correlations.items(), key=lambda item: -item[1].tau))
