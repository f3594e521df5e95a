"""What the approximate search and a sample of the pool cost.

`python -m scripts.studies.neighbors CIFAR10 [KEY=VALUE ...]`.

It fits the head of `ssl/dinov2` to 40 labels, and scores it on 2,000 test images and on the pool's hidden labels.
"""

import sys
import time
from unittest.mock import patch

import numpy as np
import torch
from scipy.stats import sem
from torch import Tensor

from lowland.data.images import UNKNOWN, Rows
from lowland.data.split import fair_sample, keep_labels
from lowland.data.table import ImageTable
from lowland.heads import graph
from lowland.heads.linear import propagated_head
from lowland.models.embedding import Features, embed
from lowland.run.experiment import draw_experiment
from lowland.run.recipes import load_recipe
from lowland.run.stages.backbone import first_backbone
from lowland.utils import hardware
from lowland.utils.process import tune_process

SEEDS, LABELS, TEST_IMAGES = 5, 40, 2000


def accuracies(features: Features, table: ImageTable, pool: Rows, labeled: list[Rows], scored: list[Rows]) -> Tensor:
    """Returns [seeds, sets], in %. The pool has the labeled images of all seeds."""
    started, classes = time.perf_counter(), len(table.classes)
    points = graph.smoothed_features(features[pool], classes)
    print(f"  the graph took {time.perf_counter() - started:.1f} s")
    found = []
    for own in labeled:
        labels = torch.from_numpy(np.where(np.isin(pool, own), table.labels[pool], UNKNOWN)).to(points.device)
        head = propagated_head(features[pool], points, labels, classes)
        found.append([(head(features[rows].cpu()).argmax(1).numpy() == table.labels[rows]).mean() for rows in scored])
    return 100 * torch.tensor(found)


def show(name: str, figures: Tensor) -> None:
    print(f"  {name}:", ", ".join(f"{each.mean():.2f} ± {sem(each):.2f}" for each in figures.T.numpy()))


def main() -> None:
    tune_process()
    experiment = draw_experiment(load_recipe("ssl/dinov2", f"data.source={sys.argv[1]}", *sys.argv[2:]))
    table, pool, backbone = experiment.table, experiment.split.pool, first_backbone(experiment, hardware.best_device())
    scored = [fair_sample(table, experiment.split.test, TEST_IMAGES), pool]
    features = embed(backbone, table, np.concatenate(scored), workers=0)
    labeled = [keep_labels(table, pool, LABELS, seed) for seed in range(SEEDS)]

    print("Exact search")
    with patch.object(graph, "MOST_SEARCHED_EXACTLY", len(pool)), patch.object(graph, "MOST_TO_WHITEN_BY", len(pool)):
        exact = accuracies(features, table, pool, labeled, scored)
    show("test and pool", exact)
    for count in (len(pool), len(pool) // 2, len(pool) // 5):
        print(f"Lowland's search, on {count:,} images")
        rows = np.union1d(fair_sample(table, pool, count), np.concatenate(labeled))
        show("less the exact search's", accuracies(features, table, rows, labeled, scored) - exact)


if __name__ == "__main__":
    main()
