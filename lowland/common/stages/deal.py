"""Deals a run's labeled images into folds: by origin, or by whole domains where there are several."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowland.common.data.images import UNKNOWN, Rows
from lowland.common.data.origins import joined
from lowland.common.data.split import folds_of
from lowland.common.evaluation.embedding import Features
from lowland.common.experiment import Experiment
from lowland.common.features.validation import Mask, twins

FOLDS, MOST_FOLDS_OF_DOMAINS = 5, 10


class Deal(NamedTuple):
    """How the folds are dealt, with an entry for each row of the pool."""

    folds: Rows
    origins: Rows
    units: Rows
    """The images of a unit tend to be right or wrong together."""
    scored: Mask


def deal_of(experiment: Experiment, features: Features, pool: Rows) -> Deal:
    table, split = experiment.table, experiment.split
    is_labeled = np.isin(pool, split.labeled)
    if not is_labeled.any():
        return Deal(np.full(len(pool), UNKNOWN), table.origins[pool], table.origins[pool], is_labeled)
    if experiment.settings.model.pretrained and len(split.labeled) > 2 and not table.is_benchmark:
        links = split.labeled[twins(features[split.labeled], table.labels[split.labeled])]
        table = replace(table, origins=joined(table.origins, links))
    sources, origins = np.unique(table.domains[split.labeled]), table.origins[pool]
    if not experiment.has_several_sources:
        folds, units = folds_of(table, pool, split.labeled, FOLDS, experiment.settings.split_seed)
        if experiment.settings.model.reads_names and len(split.labeled) >= 2 * FOLDS:  # a name can stand for a class
            is_only_label = np.isin(units, units[is_labeled & (folds == UNKNOWN) & ~np.isin(pool, table.seen)])
            folds = np.where(is_only_label, units % FOLDS, folds)
        return Deal(folds, origins, units, is_labeled & (folds != UNKNOWN))
    domains, labels = np.searchsorted(sources, table.domains[pool]), table.labels[pool]
    folds = np.where(np.isin(table.domains[pool], sources), domains % MOST_FOLDS_OF_DOMAINS, UNKNOWN)
    scored = is_labeled & ~np.isin(pool, table.seen)
    for fold in np.unique(folds[scored]):  # a class that no other domain has cannot be learned from them
        rest = is_labeled & ~np.isin(origins, origins[folds == fold])
        scored &= (folds != fold) | (np.isin(labels, labels[rest]) & (len(np.unique(labels[rest])) > 1))
    return Deal(folds, origins, domains, scored)
