"""The Hessian's trace beside Riemannian sharpness: `python -m scripts.studies.rescaling`."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from matplotlib.figure import Figure

from lowland.curvature.landscape import Landscape
from lowland.curvature.measures import DAMPING, Measures
from lowland.models.scoring import EvalLoader
from scripts.studies import CPU, save, start

FACTORS = [1 / 30, 1 / 10, 1 / 3, 1, 3, 10, 30]
BATCH_SIZES, RATES = (8, 32), (0.025, 0.05, 0.1, 0.2)
PROBES = 64


def trained(rate: float, batch_size: int) -> Landscape:
    """For the same rate times steps, so that only the noise differs."""
    steps = round(200 / rate)
    experiment, step, batches = start(
        "data.labels=200", f"optimizer.lr={rate}", f"batch_size={batch_size}", f"steps={steps}"
    )
    for index, batch in enumerate(batches.load(range(steps), CPU, workers=0)):
        step(batch, index)
    return Landscape.of(
        step.network.model.eval(),
        experiment.table,
        EvalLoader(experiment.table.images, batches.preprocessing),
        experiment.split.labeled,
    )


@torch.no_grad()
def rescaled(landscape: Landscape, factor: float) -> Landscape:
    """The same function, since ReLU passes a positive factor through."""
    model = deepcopy(landscape.model)
    for name, scale in (("1.weight", factor), ("1.bias", factor), ("3.weight", 1 / factor)):
        model.get_parameter(name).mul_(scale)
    return replace(landscape, model=model)


def main() -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    by_scale, of_trace, of_sharpness = figure.subplots(1, 3)
    models = {(size, rate): trained(rate, size) for size in BATCH_SIZES for rate in RATES}

    landscapes = [rescaled(models[32, 0.1], factor) for factor in FACTORS]
    curves = {"tr H": [Measures(each, PROBES).hessian_trace() for each in landscapes]}
    for name, damping in (("Riemannian, undamped", 1e-30), ("Riemannian", DAMPING)):
        curves[name] = [Measures(each, PROBES, damping).riemannian_sharpness() for each in landscapes]
    for name, curve in curves.items():
        by_scale.errorbar(FACTORS, *np.array(curve).T, marker="o", label=name)
        print(name, "over the factors:", *(f"{each.value:.4g}" for each in curve))
    by_scale.set(xscale="log", yscale="log", xlabel="factor a", title="One model, its layers scaled by a and 1/a")
    by_scale.legend()

    for size in BATCH_SIZES:
        measures = [Measures(models[size, rate], PROBES) for rate in RATES]
        for panel, name, curve in (
            (of_trace, "tr H", [each.hessian_trace() for each in measures]),
            (of_sharpness, "Riemannian sharpness", [each.riemannian_sharpness() for each in measures]),
        ):
            panel.errorbar(np.divide(RATES, size), *np.array(curve).T, marker="o", label=f"batch {size}")
            panel.set(xscale="log", xlabel="learning rate / batch size", title=name)
            print(f"{name} at batch {size} over the rates:", *(f"{value:.3g} ± {error:.2g}" for value, error in curve))
    of_trace.legend()
    save(figure, "rescaling")


if __name__ == "__main__":
    main()
