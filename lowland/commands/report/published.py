"""`--published`: the rows that papers print for a table's data and split."""

import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from typing import Any

import yaml

from lowland.commands.report.metrics import BALANCED, ERROR
from lowland.commands.report.tables import MEAN, Cell, Row, Table
from lowland.data.benchmarks import BENCHMARKS
from lowland.run.recipes.keys import keys_with
from lowland.utils.messages import note
from lowland.utils.settings import Role


def with_published(table: Table) -> Table:
    papers = yaml.safe_load((files("lowland.commands.report") / "published.yaml").read_text("utf-8"))
    rows = [] if table.adapted else [row for paper in papers for row in _rows(paper, table)]
    if not rows:
        note(f"No published figures are of {table.dataset} with these runs' split and metric.")
    return replace(table, rows=table.rows + rows)


def _rows(paper: dict[str, Any], table: Table) -> Iterator[Row]:
    splits = [_split_of(row.protocol) for row in table.rows]
    shown = {key for row in table.rows for key in row.settings}
    for place, column in enumerate(paper["columns"]):
        if _plain(column["dataset"]) != _plain(table.dataset) or _split_of(column) not in splits:
            continue
        like = table.rows[splits.index(_split_of(column))].protocol
        split = {key: like.get(key) for key in keys_with(Role.LABELS)}
        for method, figures in paper["rows"].items():
            cells = {metric: _cells(figures[place], table, metric) for metric in table.metrics}
            if any(cell.scores for by_column in cells.values() for cell in by_column.values()):
                settings = {key: value for key, value in split.items() if key in shown}
                yield Row(method, split | {"method": method}, settings, 1, cells, published=paper["source"])


def _cells(figure: float | list[float] | None, table: Table, metric: str) -> dict[str | None, Cell]:
    """`figure` is an accuracy, or that of each held-out domain and then their mean."""
    known: dict[str | None, float | None] = {}
    if benchmark := BENCHMARKS.get(table.dataset):
        *each, mean = figure if isinstance(figure, list) else [figure]
        known = dict(zip(benchmark.domains, each, strict=False))
        known[MEAN] = mean if table.columns[:-1] == sorted(benchmark.domains) else None
    elif not isinstance(figure, list):
        known[None] = figure
    # The test sets of the other data are balanced.
    if metric not in ("accuracy", ERROR) and (metric != BALANCED or benchmark):
        known = {}
    shares = {column: (100 - value if metric == ERROR else value) / 100 for column, value in known.items() if value}
    return {column: Cell({0: round(shares[column], 4)} if column in shares else {}, True) for column in table.columns}


def _split_of(keys: dict[str, Any]) -> dict[str, Any]:
    split = {key: keys.get(key) for key in keys_with(Role.LABELS)}
    return split | {"data.unlabeled_imbalance": split["data.unlabeled_imbalance"] or split["data.imbalance"]}


def _plain(name: str) -> str:
    return re.sub(r"\W|_", "", name).lower()
