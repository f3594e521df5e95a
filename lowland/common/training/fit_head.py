"""`model.fit_head`: the head already classifies when fine-tuning starts (Kumar et al., arXiv 2202.10054)."""

from functools import partial

import torch
from torch import nn

from lowland.common.data.split import in_turns
from lowland.common.evaluation.linear_probe import first_head
from lowland.common.evaluation.outputs import EvalLoader, shared_outputs
from lowland.common.models.heads import with_head
from lowland.common.training.step import Step
from lowland.common.training.trainer import Trainer

IMAGES = 512
IMAGES_A_CLASS = 8  # where that makes more


def fit_heads(trainer: Trainer, step: Step, views: EvalLoader) -> None:
    """The model's and any refiner's, to the same labeled images."""
    catalog, distributed, classes = trainer.catalog, step.network.parallel.distributed, len(trainer.catalog.classes)
    rows = in_turns(catalog, trainer.split.labeled, step.settings.seed)[: max(IMAGES, IMAGES_A_CLASS * classes)]
    labels = torch.from_numpy(catalog.labels[rows])

    head, previous = {}, None
    for network in (network for network in step.networks if network.head):
        encoder = with_head(network.model, network.head, nn.Identity())
        if previous is None or not _same_weights(encoder, previous):  # a refiner often starts as the model does
            features = shared_outputs(encoder, views, rows, int(step.settings.workers), distributed)
            # By one process, so that all start from the same bits.
            head = distributed.run_on_main(partial(first_head, features, labels, classes)).state_dict()
        network.model.get_submodule(network.head).load_state_dict(head)
        previous = encoder


def _same_weights(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
