"""Hands a run's images to `features.auto`, and gives its heads back with the run's own classes."""

from functools import cached_property

import numpy as np
import torch
from torch import nn

from lowland.common.data.images import UNKNOWN
from lowland.common.data.table import other_in
from lowland.common.experiment import Experiment
from lowland.common.features.auto import AutoHead, Names
from lowland.common.features.heads import linear
from lowland.common.features.other import GENERAL_WORDS
from lowland.common.features.validation import Mask
from lowland.common.models.backbone import Backbone
from lowland.common.runs.result import ChosenHead
from lowland.common.stages.deal import deal_of
from lowland.common.stages.embed import Embedded
from lowland.common.stages.names import head_of_names, head_of_words
from lowland.common.utils.errors import InputError, some

NEVER = -20.0  # the logit of a class that is never predicted, where the other logits have a mean of 0


class UselessNames(InputError):
    """Some class has only its name to go by, and the names do not work."""


class AutoHeadOfRun:
    """An `AutoHead` for a run's pool. `AutoHead` numbers `other` last, and a run may number it anywhere."""

    def __init__(self, experiment: Experiment, backbone: Backbone, embedded: Embedded) -> None:
        self.experiment, self.backbone, self.embedded = experiment, backbone, embedded
        classes = experiment.table.classes
        # Beside one class alone, `other` is a class like any.
        self.other = other_in(classes) if len(classes) > 2 else None
        self.named = [label for label in range(len(classes)) if label != self.other]
        self.order = self.named + ([] if self.other is None else [self.other])
        """The run's number of each class of `AutoHead`."""

    @cached_property
    def auto(self) -> AutoHead:
        experiment, backbone, embedded = self.experiment, self.backbone, self.embedded
        table, pool, device = experiment.table, embedded.pool, backbone.device
        is_labeled = np.isin(pool, experiment.split.labeled)
        labels = np.where(is_labeled, np.argsort(self.order)[table.labels[pool]], UNKNOWN)
        names = None
        if backbone.settings.reads_names:
            own, general = head_of_names(experiment, backbone), head_of_words(GENERAL_WORDS, backbone)
            names = Names(linear(own.weight[self.named], own.bias[self.named]).to(device), general.to(device))
        can_name_other = self.other is not None or other_in(table.classes) is None
        searched = _may_be_other(experiment, embedded) & ~is_labeled & can_name_other
        deal = deal_of(experiment, embedded.features, pool)
        features = embedded.features[pool] * embedded.scales
        adapts = experiment.settings.data.adapt and experiment.has_several_sources
        return AutoHead(
            features,
            points=features if is_labeled.all() else embedded.smoothed[pool],
            labels=torch.from_numpy(labels).to(device),
            may_be_other=torch.from_numpy(searched).to(device),
            scored=torch.from_numpy(deal.scored).to(device),
            folds=deal.folds,
            origins=deal.origins,
            classes=len(self.named),
            blocks=embedded.blocks,
            names=names,
            new_domain=np.flatnonzero((deal.folds == UNKNOWN) & adapts),
        )

    def on_all(self) -> tuple[nn.Linear, ChosenHead]:
        """Returns the head that is chosen and fitted with all folds, and what was chosen."""
        head, blend, is_other, names_fail = self.auto.fit()
        if names_fail and (lacking := self.experiment.classes_without_label):
            raise UselessNames(
                f"The labels show that the classes' names tell the model little, and no image is labeled as "
                f"{some(lacking)}. Label some of each class, or give better words in data.classes."
            )
        backbones = self.backbone.settings.name, self.backbone.settings.second
        shares = {
            source if backbone is None else f"{source}, by {backbones[backbone]} only": round(share, 3)
            for (source, backbone), share in blend.items()
            if round(share, 3)
        }
        unlabeled = self.auto.labels == UNKNOWN
        chosen = ChosenHead(shares=shares, unlabeled=int(unlabeled.sum()), other=int((is_other & unlabeled).sum()))
        return self._in_run_order(head, max(head.out_features, len(self.order))), chosen

    def without(self, kept: Mask, classes: int) -> nn.Linear:
        """Returns the head that the run would choose and fit without the folds of which no row is `kept`."""
        folds = self.auto.folds
        left_out = frozenset(folds.tolist()) - {UNKNOWN, *folds[kept].tolist()}
        return self._in_run_order(self.auto.fit(left_out).head, classes)

    def _in_run_order(self, head: nn.Linear, classes: int) -> nn.Linear:
        """Returns the head with a logit for each of the run's `classes`, whether or not it has found `other`."""
        weight, bias = (head.weight * self.embedded.scales).detach().cpu(), head.bias.detach().cpu()
        if len(bias) < classes:
            weight, bias = torch.cat([weight, 0 * weight[:1]]), torch.cat([bias, torch.tensor([NEVER])])
        places = [*np.argsort(self.order).tolist(), *range(len(self.order), classes)]
        return linear(weight[places], bias[places])


def _may_be_other(experiment: Experiment, embedded: Embedded) -> Mask:
    """Returns a mask of the pool's images that may be searched for junk.

    A domain that has no labels is not searched, since its images look strange for that reason alone.
    """
    settings, domains = experiment.settings, experiment.table.domains
    labeled, own = domains[experiment.split.labeled], domains[embedded.pool]
    is_familiar = np.isin(own, [*labeled, UNKNOWN]) | (len(labeled) == 0)
    return is_familiar & settings.model.find_other & (not settings.data.adapt)
