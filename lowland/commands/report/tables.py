"""Groups runs into the rows and cells of tables, and finds the baseline that each row is compared with."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Any, Self, TypeVar, cast

from lowland.commands.report.metrics import CROSS_VALIDATED, PERCENTAGES, WORST, figure_of, select
from lowland.commands.report.records import Record
from lowland.run.recipes.keys import keys_with, parse_value, split_overrides
from lowland.run.registry import PARTS, parts_of, spelling
from lowland.utils.messages import InputError
from lowland.utils.settings import Role

Protocol = dict[str, Any]
# A paired difference means nothing between rows that differ in one of these.
SAME_PROBLEM = ("suite", "data", "data.labels_pattern", *keys_with(Role.SPLIT, Role.LABELS))
MEAN = "mean"
T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Baseline:
    method: str
    """As protocols spell it."""
    settings: dict[str, Any]

    @classmethod
    def named(cls, text: str, records: list[Record]) -> Self:
        """Finds it from METHOD [KEY=VALUE ...]."""
        name, *overrides = text.split() or [text]
        methods = {record.protocol["method"]: record.method for record in records}
        method = _as_spelled(name, methods)
        baseline = cls(method, {key: parse_value(key, value) for key, value in split_overrides(overrides).items()})
        if text != "erm" and not any(baseline.includes(record.protocol) for record in records):
            choices = f"Choose from: {', '.join(methods.values())}"
            if method in methods:
                choices = "Copy its settings from the table"
            raise InputError(f"No run is of the --baseline {text}. {choices}.")
        return baseline

    def includes(self, protocol: Protocol) -> bool:
        return all(key in protocol and protocol[key] == value for key, value in self.keys.items())

    @property
    def keys(self) -> Protocol:
        return {"method": self.method} | self.settings

    def partner(self, protocol: Protocol, others: list[Protocol]) -> int | None:
        """Which of `others` is the baseline with the same settings, or else the only one on the same problem."""
        if self.includes(protocol):
            return None
        for keys in (protocol.keys() - self.keys.keys(), protocol.keys() & SAME_PROBLEM):
            alike = [
                index
                for index, other in enumerate(others)
                if self.includes(other) and all(other.get(key, protocol[key]) == protocol[key] for key in keys)
            ]
            if len(alike) == 1:
                return alike[0]
        return None


def _as_spelled(name: str, methods: dict[str, str]) -> str:
    """Returns a method's one spelling. `methods` has the runs' own names by theirs, and knows of users' parts."""
    if name.lower() in methods:
        return name.lower()
    for spelled, named in methods.items():
        if set(name.split("+")) == set(named.split("+")):
            return spelled
    return spelling({part: PARTS[part] for part in parts_of(name)})


@dataclass(frozen=True)
class Cell:
    scores: dict[int, float]
    """By trial."""
    complete: bool
    folds: int = 1
    """How many trials in a row are the folds of one seed."""
    images: int = 0
    """How many images all seeds share, where the scores are shares of them that are right or wrong."""
    collapsed: frozenset[int] = frozenset()
    """The trials in which a run behind the score ended with collapsed pseudo-labels."""
    interval: tuple[float, ...] = ()
    """Of a cross-validated accuracy, as its runs state it."""
    selected: dict[int, Record] = field(default_factory=dict)
    """The run behind each score. A cell that joins others has none."""
    repeats_images: bool = False
    """Whether its seeds are differences on the same few images, which no number of seeds makes sure."""

    @property
    def mean(self) -> float | None:
        return fmean(self.scores.values()) if self.scores else None

    @property
    def seeds(self) -> int:
        return len({trial // self.folds for trial in self.scores})

    @property
    def stderr(self) -> float | None:
        """Over seeds or, with folds, over those of one seed. It is never less than so many images leave open."""
        by_seed = group_by(self.scores, lambda trial: trial // self.folds if self.folds > 1 else 0).values()
        errors = [stdev(self.scores[trial] for trial in own) / math.sqrt(len(own)) for own in by_seed if len(own) > 1]
        if self.images and self.mean is not None:
            return max(fmean(errors or [0]), math.sqrt(self.mean * (1 - self.mean) / self.images))
        return fmean(errors) if errors else None

    def minus(self, other: "Cell") -> "Cell":
        """Subtracts trial by trial, which takes out the noise that both have from a trial's split."""
        paired = {trial: score - other.scores[trial] for trial, score in self.scores.items() if trial in other.scores}
        complete = self.complete and other.complete and len(paired) == len(self.scores)
        return Cell(paired, complete, self.folds, repeats_images=bool(self.images) and self.folds == 1)

    @property
    def p_value(self) -> float | None:
        """Of a two-sided t-test that these differences have a mean of 0, which they need some spread for.

        Folds share training images, so their variance is raised as by Nadeau and Bengio (2003).
        """
        from scipy.special import stdtr  # Student's distribution; it takes a second to import

        if self.mean is None or self.repeats_images or (self.stderr or 0) < 1e-12:
            return None
        count = self.folds if self.folds > 1 else len(self.scores)
        error = cast(float, self.stderr) * math.sqrt(1 + count / (count - 1) if self.folds > 1 else 1)
        return float(2 * stdtr(count - 1, -abs(self.mean) / error))


@dataclass
class Row:
    method: str
    protocol: dict[str, Any]
    settings: dict[str, Any]
    """What tells it from the table's other rows."""
    draws: int
    cells: dict[str, dict[str | None, Cell]]
    """By metric, and then by held-out domain, with the headline last."""
    baseline: "Row | None" = None
    published: str | None = None
    """Whose figures these are, if they are not of runs."""

    def difference(self, metric: str, column: str | None) -> Cell | None:
        return self.cells[metric][column].minus(self.baseline.cells[metric][column]) if self.baseline else None


@dataclass(frozen=True)
class Table:
    dataset: str
    selection: str
    rows: list[Row]
    adapted: bool = False
    keys: tuple[str, ...] = ()
    """Those whose values are the columns, in place of the held-out domains."""
    by_domain: bool = False
    remark: str = ""
    unit: str = "seeds"
    """What a cell has a score for. In the table of shared images, that is `images`."""

    @property
    def metrics(self) -> list[str]:
        return list(self.rows[0].cells)

    @property
    def columns(self) -> list[str | None]:
        return list(self.rows[0].cells[self.metrics[0]])

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for by_column in row.cells.values() for cell in by_column.values()]


def tabulate(records: list[Record], rule: str, baseline: Baseline, metrics: list[str]) -> list[Table]:
    tables = []
    by_table = group_by(records, lambda run: (run.dataset, bool(run.held_out), run.adapted, run.folds > 1))
    for (dataset, _, adapted, _), runs in sorted(by_table.items()):
        domains = sorted({run.held_out[0] for run in runs if len(run.held_out) == 1})
        groups = group_by(runs, lambda run: json.dumps(run.protocol, sort_keys=True)).values()
        rows = [
            Row(
                method=(len(group) == 1 and group[0].name) or group[0].method,
                protocol=group[0].protocol,
                settings=_settings(group[0], [other[0] for other in groups]),
                draws=len({run.draw[0] for run in group}),
                cells={metric: _cells(group, domains, rule, metric) for metric in metrics},
            )
            for group in groups
        ]
        tables.append(Table(dataset, rule, arranged(rows, baseline), adapted, by_domain=bool(domains)))
    return tables


def arranged(rows: list[Row], baseline: Baseline) -> list[Row]:
    """Returns the rows in order, each with its baseline."""
    rows = sorted(rows, key=lambda row: _place(row, baseline.method))
    for row in rows:
        partner = baseline.partner(row.protocol, [other.protocol for other in rows])
        row.baseline = None if partner is None else rows[partner]
    return rows


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def across(cells: list[Cell], metric: str) -> Cell:
    """Takes the cells' mean or worst, in each trial that all of them have."""
    shared = [trial for trial in cells[0].scores if all(trial in cell.scores for cell in cells)]
    scores = {trial: [cell.scores[trial] for cell in cells] for trial in shared}
    complete = all(cell.complete and len(cell.scores) == len(shared) for cell in cells)
    joined = {trial: min(own) if metric == WORST else fmean(own) for trial, own in scores.items()}
    collapsed = frozenset(trial for trial in shared if any(trial in cell.collapsed for cell in cells))
    return Cell(joined, complete, collapsed=collapsed)


def by_value(value: Any) -> tuple[int, float, str]:
    """Sorts numbers by size, and the rest after them."""
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))


def _cells(runs: list[Record], domains: list[str], rule: str, metric: str) -> dict[str | None, Cell]:
    trials = group_by(runs, lambda run: run.trial)
    draws = {run.draw[0] for run in runs}

    def cell(held_out: tuple[str, ...]) -> Cell:
        selected = {trial: found for trial in trials if (found := select(rule, trials[trial], held_out))}
        scores = {trial: score for trial in selected if (score := figure_of(metric, *selected[trial])) is not None}
        needed = [held_out]
        if rule == "cross-domain":
            sources = _sources([run for run in runs if run.held_out == held_out])
            needed += [tuple(sorted((*held_out, name))) for name in sources]
        finished = {(run.trial, run.draw[0], run.held_out) for run in runs if run.finished}
        whole = all((trial, draw, held) in finished for trial in trials for draw in draws for held in needed)
        folds, images = runs[0].folds, [selected[trial][0].images for trial in scores]
        is_of_folds = metric == CROSS_VALIDATED or (folds > 1 and metric in PERCENTAGES and metric != "val_accuracy")
        shared = round(folds * fmean(images)) if images and is_of_folds else 0
        collapsed = frozenset(trial for trial in scores if selected[trial][0].collapsed)
        stated = (selected[trial][0].interval or () for trial in scores if metric == CROSS_VALIDATED)
        behind = {trial: selected[trial][0] for trial in scores}
        interval = tuple(map(fmean, zip(*stated, strict=True)))
        return Cell(scores, whole and len(scores) == len(trials), folds, shared, collapsed, interval, behind)

    if not domains:
        return {None: cell(())}
    cells: dict[str | None, Cell] = {_title(domain): cell((domain,)) for domain in domains}
    if len(domains) > 1:
        whole = across(list(cells.values()), metric)
        cells[MEAN] = replace(whole, complete=whole.complete and _sources(runs) <= set(domains))
    return cells


def _title(domain: str) -> str:
    return f"{domain} (domain)" if domain == MEAN else domain


def _sources(runs: list[Record]) -> set[str]:
    return {name for run in runs for evaluation in run.evaluations.values() for name in evaluation.val}


def _settings(run: Record, others: list[Record]) -> dict[str, Any]:
    """Other data shows as its place, where that tells it apart, and otherwise as its fingerprint."""
    settings = _distinguishing(run.protocol, [other.protocol for other in others])
    on_other_data = [other.locations for other in others if other.protocol.get("data") != run.protocol.get("data")]
    if "data" in settings and run.locations not in on_other_data:
        del settings["data"]
        settings |= _distinguishing(run.locations, on_other_data)
    return settings


def _distinguishing(protocol: dict[str, Any], protocols: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        key: value
        for key, value in protocol.items()
        if key != "method" and any(other.get(key, value) != value for other in protocols)
    }


def _place(row: Row, baseline: str) -> tuple[Any, ...]:
    """The baseline first, then simpler methods before those that build on them, then by settings."""
    method = row.protocol["method"]
    settings = [by_value(value) for value in row.settings.values()]
    return row.protocol["suite"] != "Lowland", method != baseline, method.count("+"), method, settings
