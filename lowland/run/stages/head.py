"""Embeds a run's images, and fits its head to their features or makes it from the classes' names.

The head then already classifies when any fine-tuning starts (Kumar et al., arXiv 2202.10054).
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from lowland.data.images import UNKNOWN, Rows
from lowland.data.table import OTHER, other_in
from lowland.heads.linear import linear
from lowland.models.backbone import Backbone
from lowland.models.embedding import Features, embed
from lowland.run.experiment import Experiment
from lowland.run.folder.result import ChosenHead
from lowland.utils.distributed import DistributedContext
from lowland.utils.messages import note

if TYPE_CHECKING:
    from lowland.heads.classifier import FewLabelClassifier


def rows_to_embed(experiment: Experiment) -> Rows:
    settings, split = experiment.settings, experiment.split
    if settings.model.frozen and settings.steps:
        return np.concatenate([split.rows, experiment.table.compared])
    uses_images = experiment.fits_head and (settings.model.fit_head != "text" or experiment.cross_validates)
    fitted_to = experiment.head_pool if uses_images else split.labeled[:0]
    return np.concatenate([fitted_to, split.scored, experiment.table.compared]) if settings.model.frozen else fitted_to


def embed_images(
    experiment: Experiment, backbone: Backbone, distributed: DistributedContext, resuming: bool = False
) -> Features | None:
    """Embeds the images that the head is still to be fitted to. For a frozen model, it embeds the scored ones too."""
    settings, rows = experiment.settings, rows_to_embed(experiment)
    if not len(rows) or (resuming and not settings.model.frozen):
        return None
    if settings.model.head_uses_pool and (count := len(experiment.head_pool)) < len(experiment.split.pool):
        note(f"Fitting the head to a sample of {count:,} of the training images, with all that have a label.")
    return embed(backbone, experiment.table, rows, int(settings.workers), distributed)


def fit_head(
    experiment: Experiment, backbone: Backbone, features: Features | None, distributed: DistributedContext
) -> tuple[Experiment, "FewLabelClassifier | None"]:
    """Fits the backbone's head, in place. One process does, so that all start from the same bits.

    Returns the experiment, with the class `other` if the head has found images of no class, and that process's fit.
    """
    table, classifier = experiment.table, None

    def fitted() -> nn.Linear:
        nonlocal classifier
        if backbone.settings.fit_head == "text":  # which reads no image
            texts = texts_of(backbone, table.classes, experiment.settings.data.words)["texts"]
            return linear(torch.nn.functional.pad(texts, (0, backbone.linear.in_features - texts.shape[1])))
        assert features
        classifier = fit_classifier(experiment, backbone, features)
        order = np.argsort(np.argsort([*table.classes, OTHER][: len(classifier.classes_)]))
        return linear(classifier.head_.weight[order], classifier.head_.bias[order])

    backbone.take_head(distributed.run_on_main(fitted))
    if backbone.linear.out_features > len(table.classes):
        table = replace(table, classes=[*table.classes, OTHER])
        if experiment.settings.steps:  # a run with no steps says so in its result
            note("Many unlabeled images seem to be of no class, so the model gets the class `other` for similar ones.")
    return replace(experiment, table=table), classifier


def fit_classifier(experiment: Experiment, backbone: Backbone, features: Features) -> "FewLabelClassifier":
    """Fits the classifier that the recipe asks for to `experiment.head_pool`. Its labels are the classes' names."""
    from lowland.heads.classifier import FewLabelClassifier  # scikit-learn takes a second to import

    settings, table, split, pool = experiment.settings, experiment.table, experiment.split, experiment.head_pool
    names, other = np.array([*table.classes, UNKNOWN], object), other_in(table.classes)
    domains, is_labeled = table.domains[pool], np.isin(pool, split.labeled)
    if not experiment.has_several_sources:  # all domains that have labels count as one
        domains = np.where(np.isin(domains, domains[is_labeled]), UNKNOWN, domains)
    classifier = FewLabelClassifier(
        kind=backbone.settings.fit_head or "probe",  # type: ignore[arg-type]
        other=OTHER if other is None else table.classes[other],
        find_other=settings.model.find_other,
        adapt=settings.data.adapt,
        widths=backbone.widths,
        join_near_copies=settings.model.pretrained and not table.is_benchmark,
        random_state=settings.split_seed,
    )
    validates = settings.model.frozen and len(split.val)
    return classifier.fit(
        features[pool],
        names[np.where(is_labeled, table.labels[pool], UNKNOWN)],
        groups=table.origins[pool],
        domains=domains,
        classes=table.classes,
        seen=np.isin(pool, table.seen),
        validation=(features[split.val], names[table.labels[split.val]]) if validates else None,
        **texts_of(backbone, table.classes, settings.data.words),
    )


def texts_of(backbone: Backbone, classes: list[str], words: dict[str, str]) -> dict[str, Any]:
    """Returns the texts' features as a classifier's `fit` takes them, or none for a model that reads no names."""
    if not backbone.settings.reads_names:
        return {}
    return {"texts": backbone.text_features([words.get(name, name) for name in classes])}


def chosen_head(
    classifier: "FewLabelClassifier | None", experiment: Experiment, backbone: Backbone
) -> ChosenHead | None:
    """Returns what `fit_head=auto` chose, if that head is the run's result."""
    if not (classifier and classifier.blend_) or experiment.settings.steps:
        return None
    shares = {
        source if block is None else f"{source}, by {backbone.blocks[block][0]} only": round(share, 3)
        for (source, block), share in classifier.blend_.items()
        if round(share, 3)
    }
    unlabeled = ~np.isin(experiment.head_pool, experiment.split.labeled)
    other, labeled_other = (int(classifier.is_other_[each].sum()) for each in (unlabeled, ~unlabeled))
    return ChosenHead(shares=shares, unlabeled=int(unlabeled.sum()), other=other, labeled_other=labeled_other)
