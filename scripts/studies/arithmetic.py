"""Draws the results page's table of the fast recipe: `python -m scripts.studies.arithmetic FIGURE.png`."""

import re
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from scripts.logged_curves import CURVES

FIXMATCH_STEP = 0.85e-3  # PFLOPs, of a WRN-28-2
COLORS = {250: "C3", 1_000: "C2", 4_000: "C0"}
RESULTS = Path(__file__).parents[2] / "docs/results.md"
ROW = re.compile(
    r"^\| CIFAR-10 \| (?P<labels>[\d,]+) \| (?P<pflops>[\d.]+) \| (?P<recipe>[\d.]+)[^|]*\| (?P<alone>[\d.]*)",
    re.MULTILINE,
)


def main(out: Path) -> None:
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="PFLOPs of training", ylabel="CIFAR-10 test accuracy in %")
    for row in ROW.finditer(RESULTS.read_text("utf-8")):
        pflops, color = float(row["pflops"]), COLORS[int(row["labels"].replace(",", ""))]
        axes.plot(pflops, float(row["recipe"]), "o", color=color)
        if row["alone"]:
            axes.plot(pflops, float(row["alone"]), "o", color=color, markerfacecolor="white")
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
    main(Path(sys.argv[1]))
