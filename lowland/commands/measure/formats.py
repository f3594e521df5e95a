"""Measures as text and as JSON, and pictures of the loss surfaces and of each measure against the gap."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

from lowland.commands.measure.readings import BOUND, TITLES, Correlation, Reading, RunMeasures, Subject, against_gap
from lowland.common.engine.network import Network
from lowland.common.methods.kinds import Refiner
from lowland.common.methods.sft import Sft
from lowland.curvature.landscape import Surfaces, losses_over, random_plane, surface_figure
from lowland.models.build import Blueprint, build_backbone
from lowland.utils.formatting import as_lines
from lowland.utils.messages import InputError, progress, warn

NOTES = (
    "± is the standard error of the random draws. The gap is training accuracy less test accuracy. "
    "The PAC-Bayes term and the bound are indicators, not guarantees."
)
TICKS = torch.linspace(-0.25, 0.25, 9)
COLUMNS = 5


def as_text(runs: list[RunMeasures], correlations: dict[str, Correlation]) -> str:
    blocks = [_run_as_text(run) for run in runs]
    if correlations:
        rows = [[TITLES[name], f"{tau:+.2f}", f"{p:.2g}", str(count)] for name, (tau, p, count) in correlations.items()]
        blocks.append(as_lines([["Against the gap", "Kendall's τ", "p", "runs"], *rows]))
    return "\n\n".join([*blocks, NOTES])


def as_json(runs: list[RunMeasures], correlations: dict[str, Correlation]) -> str:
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


def _run_as_text(run: RunMeasures) -> str:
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


FORMATS: dict[str, Callable[[list[RunMeasures], dict[str, Correlation]], str]] = {"text": as_text, "json": as_json}


def draw_surfaces(subject: Subject, images: int, path: Path, trust_code: bool) -> None:
    plane, sft = random_plane(Network(subject.model)), subject.experiment.method.one(Refiner)
    sft = sft if isinstance(sft, Sft) else None
    refiner = _refiner(subject, sft, trust_code) if sft else None
    surfaces: Surfaces = {}
    with progress("drawing", len(subject.domains), "domains") as bar:
        for domain, rows in subject.domains.items():
            landscape = subject.landscape(rows, images)
            labels = {"hard labels": landscape.labels}
            if refiner and sft:
                with torch.no_grad():
                    logits = torch.cat([refiner(chunk) for chunk, _ in landscape.chunks])
                labels["refined labels"] = sft.soften(logits, landscape.labels)
            title = domain if domain in subject.trained else f"{domain} (held out)"
            for kind, grid in zip(labels, losses_over(landscape, plane, TICKS, list(labels.values())), strict=True):
                surfaces.setdefault(kind, {})[title] = grid
            bar.advance()
    surface_figure(surfaces, TICKS, str(subject.folder.path)[-70:]).savefig(path)


def draw_against_gap(runs: list[RunMeasures], correlations: dict[str, Correlation], path: Path) -> None:
    rows, methods = math.ceil(len(correlations) / COLUMNS), sorted({run.method for run in runs})
    figure = Figure(figsize=(2.5 * COLUMNS, 2.4 * rows + 0.4), layout="constrained")
    panels, handles = list(figure.subplots(rows, COLUMNS, sharey=True).flat), {}
    for panel, (name, correlation) in zip(panels, correlations.items(), strict=False):
        points = against_gap(runs, name)
        for run, value, gap in points:
            handles[run.method] = panel.scatter(value, 100 * gap, s=14, color=f"C{methods.index(run.method)}")
        values = [value for _, value, _ in points]
        panel.set_xscale("log" if 0 < 100 * min(values) < max(values) else "linear")
        panel.set_title(f"{TITLES[name]}\nτ = {correlation.tau:+.2f}", size=9)
    for panel in panels[len(correlations) :]:
        panel.set_visible(False)
    figure.supylabel("gap, in points of accuracy", size=10)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=min(len(handles), 6), frameon=False)
    figure.savefig(path)


def _refiner(subject: Subject, sft: Sft, trust_code: bool) -> nn.Module | None:
    """Loads the refiner as it was after the last step. Only the checkpoint has it."""
    settings = subject.experiment.settings.model.named(sft.model).model_copy(update={"pretrained": False})
    if settings.is_user_code and not trust_code:
        warn(f"The refiner is the code in '{settings.name}', so its labels are drawn only with --trust-code.")
        return None
    if settings.frozen or settings.lora or sft.frozen:
        warn("The refiner's labels are drawn only for a run without model.frozen, model.lora and sft.frozen.")
        return None
    checkpoint = None
    with suppress(InputError):
        checkpoint = subject.folder.checkpoints.read(subject.experiment.recipe.parts, subject.experiment.settings)
    if not checkpoint:
        warn(f"{subject.folder.path} has no checkpoint that is whole, so its refiner's labels cannot be drawn.")
        return None
    images, weights = subject.backbone.preprocessing, checkpoint["step"]["refiner"]["weights"]
    sizes = len(subject.experiment.table.classes), images.channels, images.size
    refiner = build_backbone(Blueprint(settings, *sizes, keeps_size=True)).model
    refiner.load_state_dict(weights)
    return refiner.to(subject.device).eval()
