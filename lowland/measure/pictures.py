"""The loss surfaces of a run, and each measure against the gap."""

import math
from contextlib import suppress
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

from lowland.common.curvature.surfaces import Surfaces, losses_over, random_plane, surface_figure
from lowland.common.engine.network import Network
from lowland.common.methods.kinds import Refiner
from lowland.common.methods.sft import Sft
from lowland.common.models.build import Blueprint, build_backbone
from lowland.common.utils.console import progress, warn
from lowland.common.utils.errors import InputError
from lowland.measure.across import Correlation, against_gap
from lowland.measure.readings import TITLES, Readings, Subject

TICKS = torch.linspace(-0.25, 0.25, 9)
COLUMNS = 5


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


def draw_against_gap(runs: list[Readings], correlations: dict[str, Correlation], path: Path) -> None:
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
    if settings.frozen or settings.lora:
        warn("The refiner's labels are drawn only for a run without model.frozen and model.lora.")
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
