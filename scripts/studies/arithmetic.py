"""Draws accuracy against arithmetic: `python -m scripts.studies.arithmetic RUNS FIGURE.png`.

RUNS has finished runs on CIFAR-10. Those of `erm` are the labels alone.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lowland.commands.report.records import read_runs
from lowland.run.folder.run_folder import folders_below_all
from scripts.logged_curves import CURVES

FIXMATCH_STEP = 0.85e-3  # PFLOPs, of a WRN-28-2
COLORS = {250: "C3", 1_000: "C2", 4_000: "C0"}


def main(runs: Path, out: Path) -> None:
    figure, points = Figure((7, 3.6), layout="constrained"), defaultdict(list)
    axes = figure.add_subplot(xscale="log", xlabel="PFLOPs of training", ylabel="CIFAR-10 test accuracy in %")
    for run in read_runs(folders_below_all([runs])):
        if run.flops:
            accuracy = run.evaluations[max(run.evaluations)].test[""]
            points[run.protocol["data.labels"], run.method, run.flops].append(100 * accuracy)
    for (labels, method, flops), scores in points.items():
        color, is_alone = COLORS[labels], method == "erm"
        axes.plot(flops / 1e15, fmean(scores), "o", color=color, markerfacecolor="white" if is_alone else color)
    for curve in CURVES:
        places = [step * FIXMATCH_STEP for step in curve.accuracy]
        axes.plot(places, list(curve.accuracy.values()), "--", color=COLORS[curve.labels], linewidth=1)
    kinds = {
        "Lowland's fast recipe": Line2D([], [], color="black", marker="o", linestyle=""),
        "The labels alone": Line2D([], [], color="black", marker="o", markerfacecolor="white", linestyle=""),
        "FixMatch, in other people's logs": Line2D([], [], color="black", linestyle="--", linewidth=1),
    }
    kinds |= {f"{labels:,} labels": Line2D([], [], color=color, linewidth=5) for labels, color in COLORS.items()}
    figure.legend(kinds.values(), kinds, loc="outside lower center", ncols=2, frameon=False)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
