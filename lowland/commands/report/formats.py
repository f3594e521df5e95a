"""The words and figures of a table, in each form. Accuracies are fractions in JSON and CSV, and otherwise in %."""

import json
import math
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len

from lowland.commands.report.metrics import CROSS_VALIDATED, DESCRIPTIONS, ERROR, PERCENTAGES, WORST
from lowland.commands.report.tables import MEAN, SAME_PROBLEM, Cell, Row, Table
from lowland.utils.formatting import Grid, aligned, as_lines, csv_row, for_csv, for_markdown

INCOMPLETE = "* Incomplete: some of its runs are missing, unfinished or without this figure, or a mean lacks a domain."
COLLAPSED = "(collapsed): some of its runs ended with their pseudo-labels collapsed onto one class."
PUBLISHED = "Published rows are their authors' figures, with their own models and protocols. They were not run here."
MARKS = {0.01: "‡", 0.05: "†"}
TESTED = "† p < 0.05, ‡ p < 0.01, by a paired two-sided t-test, with no correction for the number of comparisons."


def grid_of(table: Table, escape: Callable[[str], str], bold: str = "{}", spell: Callable[[str], str] = str) -> Grid:
    """Lays out the table's cells: the first metric in full, and each other one by its headline.

    `spell` turns the name of a method, a domain or a metric into its heading.
    """
    rows, headline, (first, *others) = table.rows, table.columns[-1], table.metrics

    def figure(cell: Cell, metric: str, sign: str = "", best: bool = False) -> str:
        scale, decimals = _units(table, metric)
        text = "n/a" if cell.mean is None else f"{scale * cell.mean:{sign}.{decimals}f}"
        text = bold.format(text) if best else text
        if cell.interval:
            text += f" ({' to '.join(f'{scale * each:.{decimals}f}' for each in cell.interval)})"
        elif cell.stderr is not None and (metric != "pflops" or cell.stderr > 1e-9 * abs(cell.mean or 0)):
            text += f" ± {scale * cell.stderr:.{decimals}f}"
        text += (_mark_of(cell) if sign else "") + ("" if cell.complete else escape("*"))
        return f"{text} (collapsed)" if cell.collapsed else text

    def column(title: str, metric: str, name: str | None) -> list[str]:
        cells = [(row, row.cells[metric][name]) for row in rows]
        texts = [
            figure(cell, metric, best=_is_best(row, rows, metric, name)) if cell.scores or not row.published else ""
            for row, cell in cells
        ]
        return [escape(spell("worst" if title == MEAN and metric == WORST and not table.keys else title)), *texts]

    def seeds(row: Row) -> str:
        cells = row.cells[first].values() if table.keys else [row.cells[first][headline]]
        counts = sorted({cell.seeds for cell in cells if cell.scores}) or [0]
        return "" if row.published else "-".join(map(str, sorted({counts[0], counts[-1]})))

    def versus(name: str | None) -> list[str]:
        """Gives the headline its differences from the baseline. Columns with no mean are each a headline."""
        baseline = next((row.baseline.method for row in rows if row.baseline), "")
        differences = [row.difference(first, name) if name in _compared(table) else None for row in rows]
        return [escape(f"vs {spell(baseline)}"), *(figure(each, first, "+") if each else "" for each in differences)]

    searched = any(row.draws > 1 for row in rows)
    columns = [
        ["method", *(escape(f"{row.method} (published)" if row.published else spell(row.method)) for row in rows)],
        ["settings", *(escape(f"{settings_of(row.settings)} {row.published or ''}".strip()) for row in rows)],
        *(each for name in table.columns for each in (column(name or first, first, name), versus(name))),
        *(column(metric, metric, headline) for metric in others),
        [table.unit, *map(seeds, rows)],
        ["draws", *(str(row.draws) if searched and not row.published else "" for row in rows)],
    ]
    return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]


def _compared(table: Table) -> list[str | None]:
    return table.columns if table.keys and MEAN not in table.columns else table.columns[-1:]


def _mark_of(difference: Cell) -> str:
    p_value = difference.p_value
    return next((mark for level, mark in MARKS.items() if p_value is not None and p_value < level), "")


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
    if table.unit != "seeds":
        return "The runs on the images that all of them held out: accuracy in %, with its standard error."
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
    error = f"with its standard error over {'images' if by_folds else 'seeds'}"
    if metric == CROSS_VALIDATED:
        error = "with its 95% interval"
    elif all(cell.stderr is None for cell in table.cells):
        error = "of one seed"
    return f"{table.dataset}{adapted}: {what}, {error}; {DESCRIPTIONS[table.selection]}."


def notes_of(table: Table) -> list[str]:
    notes = [] if all(cell.complete for cell in table.cells) else [INCOMPLETE]
    if any(cell.collapsed for cell in table.cells):
        notes.append(COLLAPSED)
    differences = (row.difference(table.metrics[0], name) for row in table.rows for name in _compared(table))
    if any(map(_mark_of, filter(None, differences))):
        notes.append(TESTED)
    if table.remark:
        notes.append(table.remark)
    if any(row.published for row in table.rows):
        notes.append(PUBLISHED)
    return [line for note in notes for line in ("", note)]


def as_json(records: list[dict[str, Any]]) -> str:
    return json.dumps(records, indent=2)


def as_csv(records: list[dict[str, Any]]) -> str:
    rows = ([settings_of(each) if isinstance(each, dict) else each for each in own.values()] for own in records)
    escaped = ([for_csv(value) if isinstance(value, str) else value for value in row] for row in rows)
    return "\n".join(map(csv_row, [*records[:1], *escaped]))


def as_text(caption: str, grid: Grid, notes: list[str]) -> str:
    head, *body = aligned(grid)
    return "\n".join([caption, "", as_lines([head, ["─" * cell_len(each) for each in head], *body]), *notes])


def as_markdown(caption: str, grid: Grid, notes: list[str]) -> str:
    """The grid's cells are escaped already."""
    head, *body = aligned(grid)
    rows = [f"| {' | '.join(row)} |" for row in (head, ["-" * cell_len(each) for each in head], *body)]
    return "\n".join([for_markdown(caption), "", *rows, *map(for_markdown, notes)])


def runs_of(table: Table) -> list[dict[str, Any]]:
    """Makes a record of each selected run, with its figure and what the search drew for it."""
    return [
        {
            "dataset": table.dataset,
            "method": row.method,
            "settings": row.settings,
            "metric": table.metrics[0],
            "column": column,
            "seed": trial // cell.folds,
            "fold": trial % cell.folds if cell.folds > 1 else None,
            "value": cell.scores[trial],
            "draw": run.draw[0],
            "drawn": json.loads(run.draw[1]),
        }
        for row in table.rows
        for column, cell in row.cells[table.metrics[0]].items()
        for trial, run in sorted(cell.selected.items())
    ]


def grid_of_runs(table: Table, escape: Callable[[str], str], spell: Callable[[str], str] = str) -> Grid:
    (scale, decimals), searched = _units(table, table.metrics[0]), any(row.draws > 1 for row in table.rows)
    column = " and ".join(table.keys) or "held out"
    grid = [
        [
            "method",
            "settings",
            column,
            "seed",
            "fold",
            spell(table.metrics[0].replace(WORST, "accuracy")),
            "draw",
            "drawn",
        ]
    ]
    for run in runs_of(table):
        drawn = {key: float(f"{each:.3g}") if isinstance(each, float) else each for key, each in run["drawn"].items()}
        grid.append([spell(run["method"]), settings_of(run["settings"]), spell(run["column"] or ""), str(run["seed"])])
        grid[-1] += ["" if run["fold"] is None else str(run["fold"]), f"{scale * run['value']:.{decimals}f}"]
        grid[-1] += [str(run["draw"]), settings_of(drawn) or "the recipe"] if searched else ["", ""]
    columns = [list(map(escape, each)) for each in zip(*grid, strict=True) if any(each[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def records_of(tables: list[Table]) -> list[dict[str, Any]]:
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
            "p_value": difference and difference.p_value,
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
