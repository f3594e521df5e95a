"""SFT on four domains of Gaussians in the plane, with a linear model: `python -m scripts.studies.toy`."""

from statistics import fmean, stdev

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from lowland.common.context import Counts
from lowland.common.data.batches import Batch
from lowland.common.engine.network import Network
from lowland.common.methods.sft import Sft, sharpness
from lowland.common.step import PseudoLabelMonitor, Step
from lowland.curvature.landscape import Landscape, Surfaces, losses_over, random_plane, surface_figure
from lowland.run.recipes import load_recipe
from scripts.studies import save

DOMAINS = ["source 1", "source 2", "source 3", "held out"]
LABELS = torch.arange(3).repeat(100)
RHO, STEPS, SEEDS = 0.3, 600, 8
RUNS = {"sam": ["method=sam"], "sft": ["method=sft"], "sft, λ2 = 0": ["method=sft", "sft.lambda2=0"]}
TICKS = torch.linspace(-1, 1, 21)


def domains(seed: int) -> list[Tensor]:
    """Each class's mean in a domain is drawn around a corner of a triangle."""
    torch.manual_seed(seed)
    angles = 2 * torch.pi * torch.arange(3) / 3
    corners = 2 * torch.stack([angles.cos(), angles.sin()], 1)
    return [(corners + 0.6 * torch.randn(3, 2))[LABELS] + 0.7 * torch.randn(len(LABELS), 2) for _ in DOMAINS]


def train(points: list[Tensor], overrides: list[str]) -> Step:
    recipe = load_recipe("domaingen/digits", f"steps={STEPS}", f"sam.rho={RHO}", "optimizer.lr=0.03", *overrides)
    settings, method, refiner = recipe.settings, recipe.method, None
    network = Network(nn.Linear(2, 3))
    if sft := method.one(Sft):
        refiner = sft.start(lambda name, frozen=False: Network(nn.Linear(2, 3)), method, settings, DOMAINS[:3])
    step = Step(settings, method, Counts(3, 900, 0, 0, domains=3), network, refiner, PseudoLabelMonitor(LABELS, [], 0))
    for index in range(STEPS):
        step(Batch(points[:3], LABELS.repeat(3), [], [], LABELS[:0]), index)
    return step


@torch.no_grad()
def targets(step: Step, points: Tensor) -> Tensor:
    if not (step.refiner and (sft := step.method.one(Sft))):
        return one_hot(LABELS).float()
    return sft.soften(step.refiner.optimizer.network.model(points), LABELS)


def main() -> None:
    surfaces: Surfaces = {}
    for run, overrides in RUNS.items():
        scores: dict[str, list[float]] = {"sharpness": [], "its range over the domains": [], "held-out accuracy": []}
        for seed in range(SEEDS):
            points = domains(seed)
            step = train(points, overrides)
            landscapes = [Landscape(step.network.model, each, targets(step, each)) for each in points]
            rises = [sharpness(each.forward, each.labels / len(LABELS), RHO).item() for each in landscapes]
            right = (landscapes[3].forward.constant.argmax(1) == LABELS).float().mean().item()
            for values, value in zip(scores.values(), (fmean(rises), np.ptp(rises), right), strict=True):
                values.append(float(value))
            if seed == 0 and "λ2" not in run:
                for name, each in zip(DOMAINS, landscapes, strict=True):
                    kinds = {"hard": LABELS} | ({"refined": each.labels} if step.refiner else {})
                    grids = losses_over(each, random_plane(step.network), TICKS, list(kinds.values()))
                    for kind, grid in zip(kinds, grids, strict=True):
                        surfaces.setdefault(f"{run}, {kind} labels", {})[name] = grid
        print(run, *(f"| {name} {fmean(v):.3f} ± {stdev(v) / SEEDS**0.5:.3f}" for name, v in scores.items()))
    save(surface_figure(surfaces, TICKS, "A linear model on four domains of Gaussians"), "toy")


if __name__ == "__main__":
    main()
