"""The five forms of a report. Accuracies are fractions in JSON and CSV, and percentages in tables."""

import json
from typing import Any

from rich.cells import cell_len

from lowland.formatting import aligned, as_lines, csv_row, for_csv, for_latex, for_markdown
from lowland.report.grid import caption_of, grid_of, notes_of, settings_of
from lowland.report.tables import Table


def _as_json(tables: list[Table]) -> str:
    return json.dumps(_records(tables), indent=2)


def _as_csv(tables: list[Table]) -> str:
    records = _records(tables)
    rows = ((record | {"settings": settings_of(record["settings"])}).values() for record in records)
    escaped = ([for_csv(value) if isinstance(value, str) else value for value in row] for row in rows)
    return "\n".join(map(csv_row, [records[0], *escaped]))


def _as_text(tables: list[Table]) -> str:
    blocks = []
    for table in tables:
        grid = aligned(grid_of(table, str))
        grid.insert(1, ["─" * cell_len(heading) for heading in grid[0]])
        blocks.append("\n".join([caption_of(table), "", as_lines(grid), *notes_of(table)]))
    return "\n\n".join(blocks)


def _as_markdown(tables: list[Table]) -> str:
    blocks = []
    for table in tables:
        grid = aligned(grid_of(table, for_markdown, bold="**{}**"))
        grid.insert(1, ["-" * cell_len(heading) for heading in grid[0]])
        rows = [f"| {' | '.join(row)} |" for row in grid]
        blocks.append("\n".join([for_markdown(caption_of(table)), "", *rows, *map(for_markdown, notes_of(table))]))
    return "\n\n".join(blocks)


def _as_latex(tables: list[Table]) -> str:
    """Writes tables for the booktabs package."""
    blocks = []
    for table in tables:
        grid = aligned(grid_of(table, for_latex, plus_minus=r"$\pm$", bold=r"\textbf{{{}}}"))
        head, *body = (" & ".join(row) + r" \\" for row in grid)
        if theirs := sum(bool(row.published) for row in table.rows):
            body.insert(-theirs, r"\midrule")
        caption = for_latex(" ".join([caption_of(table), *notes_of(table)]))
        columns = "l" * len(grid[0])
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
        lines += [r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


FORMATS = {"text": _as_text, "markdown": _as_markdown, "latex": _as_latex, "csv": _as_csv, "json": _as_json}


def _records(tables: list[Table]) -> list[dict[str, Any]]:
    """Makes a record of each cell. The last four keys are there only if some table needs them."""
    needed = {
        "adapt": any(table.adapted for table in tables),
        "column": any(table.keys for table in tables),
        "published": any(row.published for table in tables for row in table.rows),
        "collapsed": any(cell.collapsed for table in tables for cell in table.cells),
    }
    records = [
        {
            "dataset": table.dataset,
            "method": row.method,
            "settings": row.settings,
            "metric": metric,
            "domain": None if table.keys else column,
            "mean": cell.mean,
            "stderr": cell.stderr,
            "runs": 0 if row.published else len(cell.scores),
            "draws": row.draws,
            "complete": cell.complete,
            "selection": None if row.published else table.selection,
            "baseline": row.baseline and row.baseline.method,
            "difference": (difference := row.difference(metric, column)) and difference.mean,
            "difference_stderr": difference and difference.stderr,
            "adapt": table.adapted,
            "column": column,
            "published": row.published,
            "collapsed": len(cell.collapsed),
        }
        for table in tables
        for row in table.rows
        for metric, cells in row.cells.items()
        for column, cell in cells.items()
        if cell.scores or not row.published
    ]
    return [{key: value for key, value in record.items() if needed.get(key, True)} for record in records]
