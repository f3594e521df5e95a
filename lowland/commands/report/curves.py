"""`--curves`: each row's learning curve, by steps or by arithmetic."""

import math
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lowland.commands.report.formats import settings_of
from lowland.commands.report.latex import heading_of
from lowland.commands.report.metrics import ERROR, PERCENTAGES, figure_of
from lowland.commands.report.records import Record
from lowland.commands.report.tables import Cell, Table
from lowland.utils.files import replacing
from lowland.utils.messages import InputError

FORMS = ".pdf", ".png"
WIDTH, PANEL_HEIGHT = 5.5, 2.3  # inches, of which the first is a paper's line
MOST_IN_A_ROW = 2
# Names stay text, and journals refuse the Type 3 fonts that matplotlib would embed.
STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42, "font.size": 9}
LINES = "-", "--", ":"


def draw_curves(tables: list[Table], out: Path) -> None:
    """Draws a panel for each column of each table. They go by arithmetic if the tables show `pflops`."""
    if out.suffix.lower() not in FORMS:
        raise InputError(f"--curves must name a file that ends in {', '.join(FORMS)}, and not {out}.")
    by_arithmetic = any("pflops" in table.metrics for table in tables)
    panels = [
        (table, column)
        for table in tables
        for column in table.columns
        if any(_curve_of(row.cells[table.metrics[0]][column], table, by_arithmetic) for row in table.rows)
    ]
    if not panels:
        lacking = " and counted its arithmetic" * by_arithmetic
        raise InputError(f"No run has evaluated that accuracy twice{lacking}, so there are no --curves to draw.")
    across = min(len(panels), MOST_IN_A_ROW)
    down = math.ceil(len(panels) / across)
    with rc_context(STYLE):
        figure, labels = Figure((WIDTH, PANEL_HEIGHT * down + 0.5), layout="constrained"), dict[str, int]()
        for place, (table, column) in enumerate(panels, 1):
            _draw(figure.add_subplot(down, across, place), table, column, by_arithmetic, labels)
        lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
        figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=2, frameon=False)
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as file:
            figure.savefig(file, format=out.suffix[1:].lower(), dpi=200)


def _draw(axes: Axes, table: Table, column: str | None, by_arithmetic: bool, labels: dict[str, int]) -> None:
    """`labels` numbers the rows of all panels, so that each keeps its color."""
    for row in table.rows:
        if curve := _curve_of(row.cells[table.metrics[0]][column], table, by_arithmetic):
            (places, scores), label = curve, f"{heading_of(row.method)} {settings_of(row.settings)}".strip()
            mean, place = scores.mean(0), labels.setdefault(label, len(labels))
            color = f"C{place % 10}"
            axes.plot(places, mean, LINES[place // 10 % len(LINES)], color=color, label=label, linewidth=1.2)
            if len(scores) > 1:
                error = scores.std(0, ddof=1) / math.sqrt(len(scores))
                axes.fill_between(places, mean - error, mean + error, color=color, alpha=0.2, linewidth=0)
    which = f"{' and '.join(table.keys)} {column}" if table.keys else f"{heading_of(column or '')} held out"
    axes.set_title(f"{table.dataset}, {which}" if column else table.dataset)
    axes.set(xlabel="PFLOPs" if by_arithmetic else "steps", ylabel=f"{PERCENTAGES[_metric_of(table)]} in %")
    axes.locator_params("x", nbins=4)
    axes.grid(alpha=0.3)


def _metric_of(table: Table) -> str:
    """A run has the other metrics only for one step."""
    return table.metrics[0] if table.metrics[0] in (ERROR, "val_accuracy") else "accuracy"


def _curve_of(cell: Cell, table: Table, by_arithmetic: bool) -> tuple[list[float], np.ndarray] | None:
    """Returns the places of the steps that all seeds have scored, and those scores [seed, step] in %."""
    runs, metric = list(cell.selected.values()), _metric_of(table)
    curves = [_scores_of(run, metric) for run in runs]
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    if len(steps) < 2 or (by_arithmetic and not all(run.flops for run in runs)):
        return None
    per_step = fmean((run.flops or 0) / 1e15 / max(run.curve) for run in runs) if by_arithmetic else 1
    return [step * per_step for step in steps], 100 * np.array([[curve[step] for step in steps] for curve in curves])


def _scores_of(run: Record, metric: str) -> dict[int, float]:
    return {step: score for step, each in run.curve.items() if (score := figure_of(metric, run, each)) is not None}
