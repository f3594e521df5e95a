"""Where the top eigenvalue settles, with and without weight noise: `python -m scripts.studies.edge`."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import one_hot

from lowland.common.context import Context, Counts, Memory
from lowland.common.engine.network import Network
from lowland.common.engine.optimizer import OptimizerSettings, build_optimizer
from lowland.common.methods.closure import CleanPass, LossClosure
from lowland.common.methods.rules.vgd import Vgd
from lowland.common.objective import Goal
from lowland.curvature.landscape import Landscape
from lowland.curvature.measures import stability_threshold
from lowland.curvature.operators import Curvature
from lowland.models.scoring import EvalLoader
from scripts.studies import CPU, SIDE, save, start

RATE, STEPS, EVERY = 0.5, 3000, 50
RULES = [Vgd(sigma=0.0), Vgd(sigma=0.01, draws=4), Vgd(sigma=0.01), Vgd(sigma=0.03)]


def descend(rule: Vgd, images: torch.Tensor, targets: torch.Tensor) -> np.ndarray:
    """Full batches and squared error, on a tanh network. Each row is a step, its eigenvalue and its threshold."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(SIDE**2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10)
    )
    loss, counts, rows = nn.MSELoss(), Counts(10, len(images), 0, 0), []
    network = Network(model)
    goals = {"loss": Goal([images], lambda outputs: {"loss": loss(outputs, targets)})}
    closure = LossClosure(CleanPass(network, [images], 0), goals, len(images))
    settings = OptimizerSettings(lr=RATE, momentum=0.0, weight_decay=0.0, schedule="constant")
    optimizer = build_optimizer(network, settings, STEPS)
    for step in range(STEPS):
        if step % EVERY == 0:
            landscape = Landscape(model, images, targets, loss)
            (top,), (direction,) = Curvature(landscape, "hessian").top()
            slope = float(direction @ landscape.gradient)
            rows.append((step, top.item(), stability_threshold(RATE, slope, rule.noise_variance(counts, Memory(CPU)))))
        gradient = rule.gradient(closure, Context(step, step, Memory(CPU), counts))
        optimizer.step(gradient, closure.last_terms["loss"], optimizer.scheduled_lr(step))
    return np.array(rows)


def main() -> None:
    experiment, step, batches = start("data.labels=200")
    data = Landscape.of(
        step.network.model,
        experiment.table,
        EvalLoader(experiment.table.images, batches.preprocessing),
        experiment.split.labeled,
    )
    figure = Figure(figsize=(12, 3.3), layout="constrained")
    panels = figure.subplots(1, len(RULES), sharey=True)
    for panel, rule in zip(panels, RULES, strict=True):
        steps, top, threshold = descend(rule, data.images, one_hot(data.labels).float()).T
        name = f"σ = {rule.sigma}, {rule.draws} draw{'s' * (rule.draws > 1)}" if rule.sigma else "no noise"
        panel.axhline(2 / RATE, color="gray", linestyle="--", label="2/η")
        panel.plot(steps, threshold, ".", color="C1", label="(2/η) VF")
        panel.plot(steps, top, label="top eigenvalue")
        panel.set(title=name, xlabel="step")
        late = steps >= STEPS / 2
        print(f"{name}: eigenvalue {top[late].mean():.2f}, threshold {threshold[late].mean():.2f}, in the second half")
    panels[0].legend(loc="lower right")
    panels[0].set_ylim(0)
    save(figure, "edge")


if __name__ == "__main__":
    main()
