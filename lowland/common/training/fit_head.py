"""`model.fit_head`: the head already classifies when fine-tuning starts (Kumar et al., arXiv 2202.10054)."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lowland.common.data.images import Rows
from lowland.common.data.sources.base import UNKNOWN
from lowland.common.data.split import in_turns
from lowland.common.engine.network import Network
from lowland.common.evaluation.embedding import Embedding
from lowland.common.evaluation.linear_probe import first_head, logistic_head
from lowland.common.evaluation.outputs import EvalLoader, shared_outputs
from lowland.common.evaluation.propagation import propagated_head
from lowland.common.models.heads import with_head
from lowland.common.training.frozen import FrozenTrunk
from lowland.common.training.step import Step
from lowland.common.training.trainer import Trainer

IMAGES = 512
IMAGES_A_CLASS = 8  # where that makes more


def rows_to_fit(trainer: Trainer) -> Rows:
    split, kind, classes = trainer.split, trainer.settings.model.fit_head, len(trainer.table.classes)
    if kind is True:
        return in_turns(trainer.table, split.labeled, trainer.settings.seed)[: max(IMAGES, IMAGES_A_CLASS * classes)]
    return split.unlabeled if kind == "propagate" else split.labeled


def fit_heads(trainer: Trainer, step: Step, views: EvalLoader | FrozenTrunk) -> None:
    """The model's and any refiner's, to the same images."""
    table, distributed, kind = trainer.table, step.network.parallel.distributed, trainer.settings.model.fit_head
    rows, workers = rows_to_fit(trainer), int(step.settings.workers)
    labels = torch.from_numpy(np.where(np.isin(rows, trainer.split.labeled), table.labels[rows], UNKNOWN))

    def features_by(network: Network, encoder: nn.Module) -> Tensor:
        if isinstance(views, FrozenTrunk):
            return views.features[rows].flatten(1)
        if kind is True:
            return shared_outputs(encoder, views, rows, workers, distributed)
        embedding = Embedding(network.model, network.head, views.preprocessing)
        return embedding.of(table, rows, workers, distributed).to(network.device)

    fit = first_head if kind is True else propagated_head if (labels == UNKNOWN).any() else logistic_head
    head, previous = {}, None
    for network in (network for network in step.networks if network.head):
        encoder = with_head(network.model, network.head, nn.Identity())
        if previous is None or not _same_weights(encoder, previous):  # a refiner often starts as the model does
            features = features_by(network, encoder)
            # By one process, so that all start from the same bits.
            fitting = partial(fit, features, labels.to(features.device), len(table.classes))
            head = distributed.run_on_main(fitting).state_dict()
        network.model.get_submodule(network.head).load_state_dict(head)
        previous = encoder


def _same_weights(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
