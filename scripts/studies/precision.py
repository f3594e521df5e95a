"""How well bf16 and fp16 agree with fp32 on IAM's direction, the gradient of S and SFT's sharpness.

    python -m scripts.studies.precision ssl/cifar10 --weights runs/a    # a trained model
    python -m scripts.studies.precision domaingen/pacs                  # a pretrained one with a fresh head

It prints the median and the worst of several batches, at the recipe's `iam` settings.
"""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.batches import Batch
from lowland.common.engine.network import ForwardOptions, Network
from lowland.common.engine.passes import Pass
from lowland.common.methods.iam import Iam
from lowland.common.methods.inconsistency import PerturbationSearch
from lowland.common.methods.rules.sam import Sam
from lowland.common.methods.sft import sharpness
from lowland.run.experiment import draw_experiment
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import load_recipe
from lowland.run.stages.train import trial_step
from lowland.utils import hardware


def measure(network: Network, in_fp32: bool, iam: Iam, batch: Batch, seed: int) -> dict[str, Tensor]:
    while True:  # until fp16's loss scale has settled
        clean = Pass(network, batch.labeled + batch.weak, seed, False, ForwardOptions(in_fp32))
        search = PerturbationSearch(iam, clean, seed)
        inconsistency = search.inconsistency()
        labeled = Pass(network, batch.labeled[:1], seed, update_statistics=False)
        one_hot = torch.zeros_like(labeled.constant).scatter(1, batch.labels[: len(labeled.constant), None], 1)
        mass = ((1 + 9 * one_hot) / (1 + 9 * one_hot).sum()).requires_grad_()  # soft labels at α = 10
        rise = sharpness(labeled, mass, Sam().rho)
        found = {
            "cosine of δ": search.perturbation,
            "cosine of ∇S": network.gradient(inconsistency),
            "ratio of S": inconsistency.detach(),
            "ratio of sharpness": rise.detach(),
            "cosine of ∇sharpness": torch.autograd.grad(rise, mass)[0].flatten(),
        }
        if not network.loss_scale.end_step(inconsistency) or network.loss_scale.diverged:
            return {name: value.double() for name, value in found.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--weights", type=Path, help="a finished run of the same model")
    parser.add_argument("--batches", type=int, default=8)
    arguments = parser.parse_intermixed_args()

    recipe, device = load_recipe(arguments.recipe, "method=iam", *arguments.overrides), hardware.best_device()
    settings, iam = recipe.settings, recipe.method.one(Iam)
    assert iam is not None
    step, batches = trial_step(draw_experiment(recipe), device)
    model = step.network.model
    if arguments.weights:
        model.load_state_dict(RunFolder(arguments.weights).read_model().weights)

    contenders = {
        "precision=bf16": (Network(model, "bf16"), iam.needs_fp32(step.network)),
        "all in bf16": (Network(model, "bf16"), False),
        "all in fp16": (Network(model, "fp16"), False),
    }
    sizes = []
    agreement: dict[tuple[str, str], list[float]] = {}
    for seed, batch in enumerate(batches.load(range(arguments.batches), device, workers=0)):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # by default, a GPU's fp32 is TF32
            exact = measure(Network(model), True, iam, batch, seed)
        sizes.append(float(exact["ratio of S"]))
        for precision, (network, in_fp32) in contenders.items():
            for name, value in measure(network, in_fp32, iam, batch, seed).items():
                score = torch.cosine_similarity(value, exact[name], dim=0, eps=0) if value.ndim else value / exact[name]
                agreement.setdefault((precision, name), []).append(float(score))
    print(f"{settings.model.name} on {hardware.describe(device)}: S is {np.median(sizes):.3g}")
    for (kind, name), scores in agreement.items():
        print(
            f"{kind:<17}{name:<22}{np.median(scores):6.3f}  worst {max(scores, key=lambda score: abs(score - 1)):6.3f}"
        )


if __name__ == "__main__":
    main()
