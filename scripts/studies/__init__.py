"""Studies, each of which makes one figure or table of the manual."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

from lowland.common.data.batches import Batches
from lowland.common.step import Step
from lowland.run.experiment import Experiment, draw_experiment
from lowland.run.recipes import load_recipe
from lowland.run.stages.train import trial_step

CPU = torch.device("cpu")
FIGURES = Path(__file__).parents[2] / "docs/figures"
SIDE = 10
# Plain SGD at a constant rate, which is what the theory is about.
PLAIN_SGD = (
    "ssl/digits",
    "method=erm",
    "model.name=scripts.studies:relu_net",
    f"data.image_size={SIDE}",
    "ema=null",
    "precision=fp32",
    "optimizer={momentum: 0, weight_decay: 0, schedule: constant}",
)


def relu_net(num_classes: int, in_chans: int) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(in_chans * SIDE**2, 32), nn.ReLU(), nn.Linear(32, num_classes))


def start(*overrides: str) -> tuple[Experiment, Step, Batches]:
    experiment = draw_experiment(load_recipe(*PLAIN_SGD, *overrides))
    return experiment, *trial_step(experiment, CPU)


def save(figure: Figure, name: str) -> None:
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=90)
