"""The words and figures of a table, whatever its markup."""

import json
import math
from collections.abc import Callable
from typing import Any

from lowland.formatting import Grid
from lowland.report.baseline import SAME_PROBLEM
from lowland.report.metrics import CROSS_VALIDATED, ERROR, PERCENTAGES, WORST
from lowland.report.selection import DESCRIPTIONS
from lowland.report.tables import MEAN, Cell, Row, Table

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
        text += "" if cell.stderr is None else f" {plus_minus} {scale * cell.stderr:.{decimals}f}"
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
    over = "images" if by_folds or metric == CROSS_VALIDATED else "seeds"
    return f"{table.dataset}{adapted}: {what}, with its standard error over {over}; {DESCRIPTIONS[table.selection]}."


def notes_of(table: Table) -> list[str]:
    notes = [] if all(cell.complete for cell in table.cells) else [INCOMPLETE]
    if any(cell.collapsed for cell in table.cells):
        notes.append(COLLAPSED)
    if table.remark:
        notes.append(table.remark)
    if any(row.published for row in table.rows):
        notes.append(PUBLISHED)
    return [line for note in notes for line in ("", note)]
