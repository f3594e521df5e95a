"""`--columns`: the values of recipe keys, or the data sets, side by side."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from lowland.commands.report.tables import (
    MEAN,
    SAME_PROBLEM,
    Baseline,
    Cell,
    Row,
    Table,
    across,
    arranged,
    by_value,
    group_by,
)
from lowland.utils.messages import InputError, note

DATASET = "dataset"
MISSING = Cell({}, complete=True)


class Entry(NamedTuple):
    """A row of a plain table, whose headline is to become one cell."""

    table: Table
    row: Row
    column: tuple[Any, ...]

    @property
    def title(self) -> str:
        values = ", ".join(value if isinstance(value, str) else json.dumps(value) for value in self.column)
        return values if (domain := self.table.columns[-1]) in (None, MEAN) else f"{values} ({domain} alone)"


def side_by_side(tables: list[Table], keys: tuple[str, ...], baseline: Baseline) -> list[Table]:
    """A table for each metric. Generalization, adaptation and runs with no held-out domain stay apart."""
    rows = [row for table in tables for row in table.rows]
    known = {DATASET, *(key for row in rows for key in row.protocol)} - {"method", "data"}
    if unknown := [key for key in keys if key not in known]:
        varied = sorted({DATASET, *(key for row in rows for key in row.settings)} & known)
        raise InputError(f"'{unknown[0]}' cannot make the --columns. The runs offer: {', '.join(varied)}.")
    if pinned := [key for key in keys if key in baseline.settings]:
        raise InputError(f"Each of the --columns has its own baseline, so drop {pinned[0]} from --baseline.")
    kinds = group_by(tables, lambda table: (DATASET in keys or table.dataset, table.by_domain, table.adapted))
    return [_joined(group, keys, metric, baseline) for group in kinds.values() for metric in group[0].metrics]


def _joined(tables: list[Table], keys: tuple[str, ...], metric: str, baseline: Baseline) -> Table:
    entries = [
        Entry(table, row, tuple(({DATASET: table.dataset} | row.protocol).get(key, "-") for key in keys))
        for table in tables
        for row in table.rows
    ]
    ours = [entry for entry in entries if not entry.row.published]
    columns = group_by(sorted(ours, key=lambda entry: list(map(by_value, entry.column))), lambda entry: entry.title)
    # What differs only between columns, as a tuned rate may, splits no row.
    varied = {key for column in columns.values() for key in _varied([entry.row for entry in column])}

    def settings_of(row: Row) -> dict[str, Any]:
        return {key: value for key, value in (row.protocol | row.settings).items() if key in varied}

    def identity(entry: Entry) -> str:
        return json.dumps([entry.row.protocol["method"], entry.row.published, settings_of(entry.row)], sort_keys=True)

    # Rows are rivals in a column unless they differ within one.
    apart = sorted({*SAME_PROBLEM, *keys} - varied - {"suite"})
    hidden = [key for key in apart if key not in (*keys, "data") and _varies(key, [entry.row for entry in ours])]
    rows = []
    for members in group_by(entries, identity).values():
        first = members[0].row
        found = {entry.title: entry.row.cells[metric][entry.table.columns[-1]] for entry in members}
        cells: dict[str | None, Cell] = {title: found.get(title, MISSING) for title in columns}
        if keys == (DATASET,) and len(columns) > 1:
            cells[MEAN] = across(list(cells.values()), "accuracy")
        shared = [key for key in first.protocol if key not in apart]
        shared = [key for key in shared if all(each.row.protocol.get(key) == first.protocol[key] for each in members)]
        protocol = {key: first.protocol[key] for key in shared}
        draws = max(entry.row.draws for entry in members)
        rows.append(Row(first.method, protocol, settings_of(first), draws, {metric: cells}, published=first.published))
    own = arranged([row for row in rows if not row.published], baseline)
    theirs = [row for row in rows if row.published and any(cell.scores for cell in row.cells[metric].values())]
    if len(own) + len(theirs) < len(rows):
        note(f"Leaving out the published rows that have no figure for these values of {' and '.join(keys)}.")
    remark = f"The columns also differ in {', '.join(hidden)}." if hidden else ""
    dataset = ", ".join(table.dataset for table in tables)
    return replace(tables[0], dataset=dataset, rows=own + theirs, keys=keys, remark=remark)


def _varied(rows: list[Row]) -> set[str]:
    varied = {key for row in rows for key in row.settings if _varies(key, rows)}
    return varied | ({"data"} if _varies("data", rows) else set())


def _varies(key: str, rows: list[Row]) -> bool:
    shown = (row.protocol | row.settings for row in rows)
    return len({json.dumps(each[key]) for each in shown if key in each}) > 1
