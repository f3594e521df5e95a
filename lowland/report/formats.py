"""The five forms of a report. Accuracies are fractions in JSON and CSV, and percentages in tables."""

import csv
import io
import json
import math
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len

from lowland.formatting import Grid, aligned, as_lines, for_csv, for_latex, for_markdown
from lowland.report.metrics import ACCURACIES, CROSS_VALIDATED
from lowland.report.selection import DESCRIPTIONS
from lowland.report.tables import Cell, Table


def _as_json(tables: list[Table]) -> str:
    return json.dumps(_records(tables), indent=2)


def _as_csv(tables: list[Table]) -> str:
    records, text = _records(tables), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(records[0])
    for record in records:
        values = (record | {"settings": _settings(record["settings"])}).values()
        writer.writerow(for_csv(value) if isinstance(value, str) else value for value in values)
    return text.getvalue().rstrip("\n")


def _as_text(tables: list[Table]) -> str:
    blocks = []
    for table in tables:
        grid = aligned(_grid(table, str))
        grid.insert(1, ["─" * cell_len(heading) for heading in grid[0]])
        blocks.append("\n".join([_caption(table), "", as_lines(grid), *_notes(table)]))
    return "\n\n".join(blocks)


def _as_markdown(tables: list[Table]) -> str:
    blocks = []
    for table in tables:
        grid = aligned(_grid(table, for_markdown))
        grid.insert(1, ["-" * cell_len(heading) for heading in grid[0]])
        rows = [f"| {' | '.join(row)} |" for row in grid]
        blocks.append("\n".join([for_markdown(_caption(table)), "", *rows, *map(for_markdown, _notes(table))]))
    return "\n\n".join(blocks)


def _as_latex(tables: list[Table]) -> str:
    """It needs the booktabs package."""
    blocks = []
    for table in tables:
        grid = aligned(_grid(table, for_latex, plus_minus=r"$\pm$"))
        head, *body = (" & ".join(row) + r" \\" for row in grid)
        caption = for_latex(" ".join([_caption(table), *_notes(table)]))
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{{'l' * len(grid[0])}}}",
        ]
        lines += [r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


FORMATS: dict[str, Callable[[list[Table]], str]] = {
    "text": _as_text,
    "markdown": _as_markdown,
    "latex": _as_latex,
    "csv": _as_csv,
    "json": _as_json,
}


def _records(tables: list[Table]) -> list[dict[str, Any]]:
    return [
        {
            "dataset": table.dataset,
            "method": row.method,
            "settings": row.settings,
            "metric": metric,
            "domain": column,
            "mean": cell.mean,
            "stderr": cell.stderr,
            "runs": len(cell.scores),
            "draws": row.draws,
            "complete": cell.complete,
            "selection": table.selection,
            "baseline": row.baseline and row.baseline.method,
            "difference": (difference := row.difference(metric, column)) and difference.mean,
            "difference_stderr": difference and difference.stderr,
        }
        for table in tables
        for row in table.rows
        for metric, cells in row.cells.items()
        for column, cell in cells.items()
    ]


def _grid(table: Table, escape: Callable[[str], str], plus_minus: str = "±") -> Grid:
    """The first metric is shown in full, and each other one by its headline."""

    def column(title: str, metric: str, cells: list[Cell | None], sign: str = "") -> list[str]:
        scale, decimals = _units(table, metric)

        def figure(cell: Cell) -> str:
            text = "n/a" if cell.mean is None else f"{scale * cell.mean:{sign}.{decimals}f}"
            text += "" if cell.stderr is None else f" {plus_minus} {scale * cell.stderr:.{decimals}f}"
            return text if cell.complete else text + escape("*")

        return [escape(title), *(figure(cell) if cell else "" for cell in cells)]

    rows, headline, (first, *others) = table.rows, table.columns[-1], table.metrics
    baseline = next((row.baseline.method for row in rows if row.baseline), "")
    columns = [
        ["method", *(escape(row.method) for row in rows)],
        ["settings", *(escape(_settings(row.settings)) for row in rows)],
        *(column(name or first, first, [row.cells[first][name] for row in rows]) for name in table.columns),
        column(f"vs {baseline}", first, [row.difference(first, headline) for row in rows], "+"),
        *(column(metric, metric, [row.cells[metric][headline] for row in rows]) for metric in others),
        ["seeds", *(str(len(row.cells[first][headline].scores)) for row in rows)],
        ["draws", *(str(row.draws) if any(other.draws > 1 for other in rows) else "" for row in rows)],
    ]
    return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]


def _units(table: Table, metric: str) -> tuple[int, int]:
    """A factor, and how many decimals. A figure that is no accuracy gets three digits in its largest cell."""
    if metric in (*ACCURACIES, CROSS_VALIDATED):
        return 100, 1
    largest = max(abs(cell.mean or 0) for row in table.rows for cell in row.cells[metric].values())
    return 1, max(0, 2 - math.floor(math.log10(largest or 1)))


def _settings(settings: dict[str, Any]) -> str:
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return " ".join(f"{key}={text if len(text) <= 60 else text[:57] + '...'}" for key, text in texts.items())


def _caption(table: Table) -> str:
    metric, by_domain = table.metrics[0], table.columns != [None]
    roles = {"accuracy": "test", "val_accuracy": "validation", CROSS_VALIDATED: "cross-validated"}
    what = f"{roles[metric]} accuracy in %" if metric in roles else metric
    where = " for each held-out domain" * by_domain
    return f"{table.dataset}: {what}{where}, with its standard error over seeds; {DESCRIPTIONS[table.selection]}."


def _notes(table: Table) -> list[str]:
    complete = all(cell.complete for row in table.rows for cells in row.cells.values() for cell in cells.values())
    return [] if complete else ["", "* Incomplete: some of its runs are missing, unfinished or without this figure."]
