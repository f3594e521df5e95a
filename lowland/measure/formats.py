"""Measures as text and as JSON."""

import json
from collections.abc import Callable
from typing import Any

from lowland.formatting import as_lines
from lowland.measure.across import Correlation
from lowland.measure.readings import BOUND, TITLES, Reading, Readings

NOTES = (
    "± is the standard error of the random draws. The gap is training accuracy less test accuracy. "
    "The PAC-Bayes term and the bound are indicators, not guarantees."
)


def as_text(runs: list[Readings], correlations: dict[str, Correlation]) -> str:
    blocks = [_run_as_text(run) for run in runs]
    if correlations:
        rows = [[TITLES[name], f"{tau:+.2f}", f"{p:.2g}", str(count)] for name, (tau, p, count) in correlations.items()]
        blocks.append(as_lines([["Against the gap", "Kendall's τ", "p", "runs"], *rows]))
    return "\n\n".join([*blocks, NOTES])


def as_json(runs: list[Readings], correlations: dict[str, Correlation]) -> str:
    def described(readings: dict[str, Reading]) -> dict[str, Any]:
        return {name: _reading_as_json(name, each) for name, each in readings.items()}

    listed = [
        {
            "run": str(run.path),
            "method": run.method,
            "gap": run.gap,
            "measures": described(run.whole),
            "domains": [
                {"domain": name or None, "held_out": name not in run.sources, "measures": described(readings)}
                for name, readings in run.domains.items()
            ],
        }
        for run in runs
    ]
    ranks = {name: correlation._asdict() for name, correlation in correlations.items()}
    return json.dumps({"runs": listed, "kendall": ranks}, indent=2)


def _reading_as_json(name: str, reading: Reading) -> dict[str, Any]:
    if isinstance(reading, str):
        return {"skipped": reading}
    return reading._asdict() | ({"vacuous": reading.value >= 1} if name == BOUND else {})


def _run_as_text(run: Readings) -> str:
    heading = ["", *(name if name in run.sources else f"{name} (held out)" for name in run.domains)]
    columns = list(run.domains.values())
    rows = [[TITLES[name], *(_cell(name, column[name]) for column in columns)] for name in columns[0]]
    wholes = [[TITLES[name], _cell(name, reading)] for name, reading in run.whole.items()]
    grids = [[heading, *rows], wholes] if rows and any(heading) else [rows + wholes]
    tables = "\n\n".join(as_lines(grid) for grid in grids if grid)

    skipped: dict[str, dict[str, None]] = {}
    for readings in [*run.domains.values(), run.whole]:
        for name, reading in readings.items():
            if isinstance(reading, str):
                skipped.setdefault(reading, {})[TITLES[name]] = None
    reasons = [f"Skipped {'; '.join(titles)}: {reason}." for reason, titles in skipped.items()]
    gap = "" if run.gap is None else f", with a gap of {100 * run.gap:.1f} points"
    return "\n".join([f"{run.path}: {run.method}{gap}", tables, *reasons])


def _cell(name: str, reading: Reading) -> str:
    if isinstance(reading, str):
        return "skipped"
    error = "" if reading.stderr is None else f" ± {_number(reading.stderr, 2)}"
    return _number(reading.value, 3) + error + (" (vacuous)" if name == BOUND and reading.value >= 1 else "")


def _number(value: float, digits: int) -> str:
    rounded = f"{value:.{digits}g}"
    return f"{float(rounded):,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e7 else rounded


FORMATS: dict[str, Callable[[list[Readings], dict[str, Correlation]], str]] = {"text": as_text, "json": as_json}
