"""The words and figures of a table, in five forms. Accuracies are fractions in JSON and CSV, and otherwise in %."""

import json
import math
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len

from lowland.commands.report.metrics import CROSS_VALIDATED, DESCRIPTIONS, ERROR, PERCENTAGES, WORST
from lowland.commands.report.tables import MEAN, SAME_PROBLEM, Cell, Row, Table
from lowland.utils.formatting import Grid, aligned, as_lines, csv_row, for_csv, for_latex, for_markdown

INCOMPLETE = "* Incomplete: some of its runs are missing, unfinished or without this figure."
COLLAPSED = "(collapsed): some of its runs ended with their pseudo-labels collapsed onto one class."
PUBLISHED = "Published rows are their authors' figures, with their own models and protocols. They were not run here."


def grid_of(table: Table, escape: Callable[[str], str], plus_minus: str = "±", bold: str = "{}") -> Grid:
    """Lays out the table's cells: the first metric in full, and each other one by its headline."""
    rows, headline, (first, *others) = table.rows, table.columns[-1], table.metrics

    def figure(cell: Cell, metric: str, sign: str = "", best: bool = False) -> str:
        scale, decimals = _units(table, metric)
        text = "n/a" if cell.mean is None else f"{scale * cell.mean:{sign}.{decimals}f}"
        text = bold.format(text) if best else text
        if cell.interval:
            text += f" ({' to '.join(f'{scale * each:.{decimals}f}' for each in cell.interval)})"
        elif cell.stderr is not None:
            text += f" {plus_minus} {scale * cell.stderr:.{decimals}f}"
        text += "" if cell.complete else escape("*")
        return f"{text} (collapsed)" if cell.collapsed else text

    def column(title: str, metric: str, name: str | None) -> list[str]:
        cells = [(row, row.cells[metric][name]) for row in rows]
        texts = [
            figure(cell, metric, best=_is_best(row, rows, metric, name)) if cell.scores or not row.published else ""
            for row, cell in cells
        ]
        return [escape("worst" if title == MEAN and metric == WORST and not table.keys else title), *texts]

    def seeds(row: Row) -> str:
        cells = row.cells[first].values() if table.keys else [row.cells[first][headline]]
        counts = sorted({cell.seeds for cell in cells if cell.scores}) or [0]
        return "" if row.published else "-".join(map(str, sorted({counts[0], counts[-1]})))

    baseline = next((row.baseline.method for row in rows if row.baseline), "")
    differences = [row.difference(first, headline) if headline == MEAN or not table.keys else None for row in rows]
    searched = any(row.draws > 1 for row in rows)
    columns = [
        ["method", *(escape(f"{row.method} (published)" if row.published else row.method) for row in rows)],
        ["settings", *(escape(f"{settings_of(row.settings)} {row.published or ''}".strip()) for row in rows)],
        *(column(name or first, first, name) for name in table.columns),
        [escape(f"vs {baseline}"), *(figure(cell, first, "+") if cell else "" for cell in differences)],
        *(column(metric, metric, headline) for metric in others),
        ["seeds", *map(seeds, rows)],
        ["draws", *(str(row.draws) if searched and not row.published else "" for row in rows)],
    ]
    return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]


def _is_best(row: Row, rows: list[Row], metric: str, column: str | None) -> bool:
    """Whether the row is best as printed, among at least two complete rows of runs on the same problem."""

    def merit(each: Row) -> float | None:
        cell = each.cells[metric][column]
        if each.published or cell.mean is None or not cell.complete or metric not in PERCENTAGES:
            return None
        return round(100 * cell.mean, 1) * (-1 if metric == ERROR else 1)

    rivals = [each for each in rows if all(each.protocol.get(key) == row.protocol.get(key) for key in SAME_PROBLEM)]
    merits = [score for score in map(merit, rivals) if score is not None]
    return len(merits) > 1 and merit(row) == max(merits)


def _units(table: Table, metric: str) -> tuple[int, int]:
    """Returns a factor and a number of decimals. A metric that is no accuracy gets three digits in its largest cell."""
    if metric in PERCENTAGES:
        return 100, 1
    largest = max(abs(cell.mean or 0) for row in table.rows for cell in row.cells[metric].values())
    return 1, max(0, 2 - math.floor(math.log10(largest or 1)))


def settings_of(settings: dict[str, Any]) -> str:
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return " ".join(f"{key}={text if len(text) <= 60 else text[:57] + '...'}" for key, text in texts.items())


def caption_of(table: Table) -> str:
    metric = table.metrics[0]
    what = f"{PERCENTAGES[metric]} in %" if metric in PERCENTAGES else metric
    by_folds = any(row.protocol.get("data.folds") for row in table.rows)
    if by_folds:
        what = f"cross-validated {what.replace('test ', '')}"
    if table.by_domain:
        what += ", over the held-out domains," if table.keys else " for each held-out domain"
    elif metric != CROSS_VALIDATED and any(row.protocol.get("task") == "domaingen" for row in table.rows):
        what += " on the training domains"
    if table.keys:
        what += f" for each {' and '.join(table.keys)}"
    adapted = ", adapted (trained on the held-out domain's images, without their labels)" if table.adapted else ""
    error = f"standard error over {'images' if by_folds else 'seeds'}"
    if metric == CROSS_VALIDATED:
        error = "95% interval"
    return f"{table.dataset}{adapted}: {what}, with its {error}; {DESCRIPTIONS[table.selection]}."


def notes_of(table: Table) -> list[str]:
    notes = [] if all(cell.complete for cell in table.cells) else [INCOMPLETE]
    if any(cell.collapsed for cell in table.cells):
        notes.append(COLLAPSED)
    if table.remark:
        notes.append(table.remark)
    if any(row.published for row in table.rows):
        notes.append(PUBLISHED)
    return [line for note in notes for line in ("", note)]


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
