"""Draws the README's picture, with a panel for each report.

    lowland report runs/domaingen-pacs-cpu --format json > pacs.json
    python scripts/picture.py 'PACS, mean of 4 unseen domains=pacs.json' ...

Each argument is a panel's title and its report, which has accuracy alone and one row for each method.
"""

import json
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

PICTURE = Path(__file__).parents[1] / "docs/figures/results.png"
SPAN = 10
"""Points of accuracy across a panel, unless it needs more, so that equal differences look equal."""


def draw(axes: Axes, title: str, report: Path) -> None:
    cells = [cell for cell in json.loads(report.read_text()) if cell["domain"] in (None, "mean")]
    means = [100 * cell["mean"] for cell in cells]
    for place, (cell, mean) in enumerate(zip(cells, means, strict=True)):
        color = "gray" if cell["method"] == "erm" else "tab:blue"
        axes.errorbar(mean, place, xerr=100 * (cell["stderr"] or 0), fmt="o", color=color, capsize=3)
        axes.annotate(f"{mean:.1f}", (mean, place), (0, 6), textcoords="offset points", ha="center", size=9)
    axes.set_yticks(range(len(cells)), [cell["method"] for cell in cells], family="monospace")
    axes.set(title=title, xlabel="test accuracy in %", ylim=(len(cells) - 0.5, -0.8))
    margin = max(2, (SPAN - (max(means) - min(means))) / 2)
    axes.set_xlim(min(means) - margin, max(means) + margin)
    axes.spines[["top", "right"]].set_visible(False)


def main(panels: list[str]) -> None:
    figure = Figure(figsize=(4.8 * len(panels), 2.7), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        title, _, report = panel.rpartition("=")
        draw(axes, title, Path(report))
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1:])
