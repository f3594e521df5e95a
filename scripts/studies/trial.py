"""A fair trial of IAM and SFT from CLIP's text head: `python -m scripts.studies.trial PACS few|all [KEY=VALUE ...]`.

For each held-out domain, each method gets as many random draws of its keys, and keeps the draw that does best on the
source domains' validation images. That draw then runs with fresh seeds.
"""

import sys
from random import Random
from typing import Any

import numpy as np
from scipy.stats import sem

from lowland.common.settings import Power, Range, Uniform
from lowland.models.backbone import Backbone
from lowland.models.embedding import Features
from lowland.models.scoring import mean_accuracy, of_role
from lowland.run.experiment import Experiment, draw_experiment
from lowland.run.folder.journal import Journal
from lowland.run.recipes import changed, load_recipe
from lowland.run.stages.backbone import first_backbone
from lowland.run.stages.head import embed_images, fit_head
from lowland.run.stages.settle import settle
from lowland.run.stages.train import build_loop, train
from lowland.utils import hardware
from lowland.utils.distributed import SINGLE_PROCESS
from lowland.utils.formatting import as_lines
from lowland.utils.messages import quietly
from lowland.utils.randomness import seed_for

DRAWS, TUNING_SEED, SEEDS = 12, 10, range(10)
LABELS = {
    # The validation labels far outnumber these, so they pick the draw but not the step.
    "few": ["data.labels=14", "batch_size=14", "data.unlabeled_ratio=8", "evaluate_every=null"],
    "all": [],
}
SHARED: dict[str, Range] = {"optimizer.lr": Power(10, -3.5, -1), "optimizer.weight_decay": Power(10, -3, 0)}
SAM: dict[str, Range] = {"sam.rho": Power(10, -2, 0)}
METHODS: dict[str, tuple[str, dict[str, Range]]] = {
    "erm": ("erm", {}),
    "sam": ("sam", SAM),
    "sam with smoothing": ("sam", SAM | {"label_smoothing": Power(10, -2.5, -0.5)}),
    "iam": ("iam", {"iam.rho": Power(10, -2, 0), "iam.beta": Power(10, -1, 1)}),
    "sft": ("sft", SAM | {"sft.alpha": Power(10, 1, 4), "sft.lambda1": Uniform(0, 1), "sft.lambda2": Uniform(0, 1)}),
}


def accuracies(base: Experiment, backbone: Backbone, features: Features, keys: dict[str, Any]) -> tuple[float, float]:
    """Trains a copy of the head as a run would, and returns its validation and its test accuracy in %."""
    experiment = settle(draw_experiment(changed(base.recipe, keys), base.table), backbone, SINGLE_PROCESS)
    head = backbone.with_own_head()
    loop = build_loop(experiment, head, features, SINGLE_PROCESS)
    answers = train(loop, head, Journal()).answers
    return 100 * (mean_accuracy(of_role(answers, "val")) or 0), 100 * (mean_accuracy(of_role(answers, "test")) or 0)


def main(source: str, labels: str, *overrides: str) -> None:
    base = draw_experiment(load_recipe("domaingen/clip", f"data.source={source}", *LABELS[labels], *overrides))
    backbone, domains = first_backbone(base, hardware.best_device()), base.table.domain_names
    features = embed_images(base.with_settings(workers=0), backbone, SINGLE_PROCESS)
    assert features is not None
    fit_head(base, backbone, features, SINGLE_PROCESS)

    def tested(method: str, ranges: dict[str, Range], domain: str) -> list[float]:
        draws = [
            {key: rule.draw(Random(seed_for(draw, key)), None) for key, rule in (SHARED | ranges).items()}
            | {"method": method, "data.test_domain": domain}
            for draw in range(DRAWS)
        ]
        with quietly():
            best = max(draws, key=lambda keys: accuracies(base, backbone, features, keys | {"seed": TUNING_SEED})[0])
            print(best, file=sys.stderr)
            return [accuracies(base, backbone, features, best | {"seed": seed})[1] for seed in SEEDS]

    scores = {name: np.array([tested(*method, domain) for domain in domains]) for name, method in METHODS.items()}
    grid = [["method", *domains, "mean", "vs erm"]]
    for name, own in scores.items():
        means, gains = own.mean(0), own.mean(0) - scores["erm"].mean(0)
        summary = f"{means.mean():.2f} ± {sem(means):.2f}", f"{gains.mean():+.2f} ± {sem(gains):.2f}"
        grid.append([name, *(f"{each:.1f}" for each in own.mean(1)), *summary])
    print(as_lines(grid))


if __name__ == "__main__":
    main(*sys.argv[1:])
