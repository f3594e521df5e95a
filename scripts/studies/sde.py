"""SGD beside its stochastic differential equation, and the bounds: `python -m scripts.studies.sde`."""

import numpy as np
import torch
from matplotlib.figure import Figure

from lowland.curvature.landscape import Landscape
from lowland.curvature.measures import end_bound
from lowland.models.scoring import EvalLoader
from lowland.run.track_curvature import CurvatureMonitor
from scripts.studies import CPU, save, start

LABELED, BATCH_SIZE, RATE, STEPS, EVERY, SEEDS = 200, 10, 0.1, 1500, 150, 3
# With a batch as large as the set, sde adds no noise.
RUNS = {"SGD": ("erm", BATCH_SIZE), "sde": ("sde", BATCH_SIZE), "full batches": ("sde", LABELED)}


def curves(method: str, batch_size: int, seed: int) -> dict[str, list[float]]:
    overrides = f"data.labels={LABELED}", f"optimizer.lr={RATE}", f"steps={STEPS}", f"evaluate_every={EVERY}"
    experiment, step, batches = start(*overrides, f"method={method}", f"batch_size={batch_size}", f"seed={seed}")
    model, split = step.network.model, experiment.split
    views = EvalLoader(experiment.table.images, batches.preprocessing)
    watch = CurvatureMonitor(experiment, views, step.optimizer, step.counts, step.memory_of("rule"))
    trained, test = (Landscape.of(model, experiment.table, views, rows) for rows in (split.labeled, split.test))
    first, lines = trained.weights, []
    for index, batch in enumerate(batches.load(range(STEPS), CPU, workers=0)):
        step(batch, index)
        if (index + 1) % EVERY == 0:
            tracked = watch.measure(index + 1)
            with torch.no_grad():
                right = [
                    (model(each.images).argmax(1) == each.labels).float().mean().item() for each in (trained, test)
                ]
                loss = trained.loss(model(trained.images), trained.labels).item()
            distance = (trained.weights - first).norm().item()
            lines.append(
                {
                    "training loss": loss,
                    "test accuracy": right[1],
                    "top eigenvalue": tracked["curvature/top_eigenvalue"],
                    "true gap": right[0] - right[1],
                    "trajectory bound": tracked.get("curvature/trajectory_bound", np.inf),
                    "end bound": end_bound(distance, len(first), LABELED, batch_size, RATE),
                }
            )
    return {name: [line[name] for line in lines] for name in lines[0]}


def main() -> None:
    figure, steps = Figure(figsize=(13, 3.4), layout="constrained"), np.arange(EVERY, STEPS + 1, EVERY)
    *panels, bounds = figure.subplots(1, 4)
    for (run, arguments), style in zip(RUNS.items(), ("-", "--", ":"), strict=True):
        seeds = [curves(*arguments, seed) for seed in range(SEEDS)]
        means = {name: np.mean([each[name] for each in seeds], 0) for name in seeds[0]}
        print(run, "at the end:", ", ".join(f"{name} {mean[-1]:.3g}" for name, mean in means.items()))
        for panel, name in zip(panels, means, strict=False):
            panel.plot(steps, means[name], style, label=run)
            panel.set(title=name, xlabel="step")
        for color, name in enumerate(list(means)[3:] if arguments[1] < LABELED else [], 3):
            bounds.plot(steps, means[name], style, color=f"C{color}", label=name if run == "SGD" else None)
    bounds.axhline(1, color="gray", linewidth=0.8, label="vacuous above")
    bounds.set(yscale="log", title="bounds: SGD solid, sde dashed", xlabel="step")
    bounds.legend(fontsize=7, ncols=2, loc="center", bbox_to_anchor=(0.5, 0.4))
    panels[0].set_yscale("log")
    panels[0].legend()
    save(figure, "sde")


if __name__ == "__main__":
    main()
