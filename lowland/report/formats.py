"""The five forms of a report. Accuracies are fractions in JSON and CSV, and percentages in tables."""

import csv
import io
import json
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len

from lowland.common.escaping import for_csv, for_latex, for_markdown
from lowland.report.selection import DESCRIPTIONS
from lowland.report.tables import Cell, Table

Grid = list[list[str]]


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
        grid = _aligned(_grid(table, str))
        grid.insert(1, ["─" * cell_len(heading) for heading in grid[0]])
        blocks.append("\n".join([_caption(table), "", *("  ".join(row).rstrip() for row in grid), *_notes(table)]))
    return "\n\n".join(blocks)


def _as_markdown(tables: list[Table]) -> str:
    blocks = []
    for table in tables:
        grid = _aligned(_grid(table, for_markdown))
        grid.insert(1, ["-" * cell_len(heading) for heading in grid[0]])
        rows = [f"| {' | '.join(row)} |" for row in grid]
        blocks.append("\n".join([for_markdown(_caption(table)), "", *rows, *map(for_markdown, _notes(table))]))
    return "\n\n".join(blocks)


def _as_latex(tables: list[Table]) -> str:
    """It needs the booktabs package."""
    blocks = []
    for table in tables:
        grid = _aligned(_grid(table, for_latex, plus_minus=r"$\pm$"))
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
            "domain": column,
            "mean": cell.mean,
            "stderr": cell.stderr,
            "runs": len(cell.scores),
            "draws": row.draws,
            "complete": cell.complete,
            "selection": table.selection,
            "baseline": row.baseline and row.baseline.method,
            "difference": (difference := row.difference(column)) and difference.mean,
            "difference_stderr": difference and difference.stderr,
        }
        for table in tables
        for row in table.rows
        for column, cell in row.cells.items()
    ]


def _grid(table: Table, escape: Callable[[str], str], plus_minus: str = "±") -> Grid:
    def figure(cell: Cell | None, sign: str = "") -> str:
        if cell is None:
            return ""
        text = "n/a" if cell.mean is None else f"{100 * cell.mean:{sign}.1f}"
        text += "" if cell.stderr is None else f" {plus_minus} {100 * cell.stderr:.1f}"
        return text if cell.complete else text + escape("*")

    rows, headline = table.rows, table.columns[-1]
    baseline = next((row.baseline.method for row in rows if row.baseline), "")
    columns = [
        ["method", *(escape(row.method) for row in rows)],
        ["settings", *(escape(_settings(row.settings)) for row in rows)],
        *([escape(name or "accuracy"), *(figure(row.cells[name]) for row in rows)] for name in table.columns),
        [escape(f"vs {baseline}"), *(figure(row.difference(headline), "+") for row in rows)],
        ["seeds", *(str(len(row.cells[headline].scores)) for row in rows)],
        ["draws", *(str(row.draws) if any(other.draws > 1 for other in rows) else "" for row in rows)],
    ]
    return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]


def _aligned(grid: Grid) -> Grid:
    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    return [[text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)] for row in grid]


def _settings(settings: dict[str, Any]) -> str:
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return " ".join(f"{key}={text if len(text) <= 60 else text[:57] + '...'}" for key, text in texts.items())


def _caption(table: Table) -> str:
    what = "test accuracy" if table.columns == [None] else "accuracy on each held-out domain"
    return f"{table.dataset}: {what} in %, with its standard error over seeds; {DESCRIPTIONS[table.selection]}."


def _notes(table: Table) -> list[str]:
    complete = all(cell.complete for row in table.rows for cell in row.cells.values())
    return [] if complete else ["", "* Incomplete: some of its runs are missing or unfinished."]
