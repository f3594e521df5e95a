"""Cross-validation of any way to fit a head: its folds, and the accuracy that they show."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lowland.data.images import UNKNOWN, Mask, Rows
from lowland.data.origins import Pairs, joined, standing_out
from lowland.data.split import folds_of
from lowland.heads.graph import nearest
from lowland.heads.parameters import HeadParameters
from lowland.utils.messages import progress

FOLD_DEPENDENCE = 1.3  # folds share training images, so their mean varies more (Bates et al., arXiv 2104.00673)
MOST_DOMAIN_FOLDS = 10
FEWEST_AT_RANDOM = 10  # labeled images that no model picked, for a head to be scored on those alone
MOST_NEAR_COPIES, FARTHEST_NEAR_COPY = 4, 0.15  # of a row; one less the cosine
Fit = Callable[[Mask], nn.Linear]
"""Fits a head to the rows that a mask keeps."""


class Folds(NamedTuple):
    """Each array has an entry for each row."""

    numbers: Rows
    """A row whose fold is UNKNOWN is always fitted to."""
    origins: Rows
    """An origin is left out with any fold that holds one of its rows."""
    units: Rows
    """The rows of a unit tend to be right or wrong together."""
    scored: Mask
    """The labeled rows that the other folds can predict."""
    by_domain: bool = False


class CrossValidated(NamedTuple):
    accuracy: float
    interval: tuple[float, float]
    """At 95%."""
    labels_alone: float
    """The accuracy of a logistic regression on the labeled rows, in the same folds."""
    counted: Mask
    """The rows that these figures are about."""
    only_random: bool
    """Whether those are just the rows that no model picked."""
    rows: Rows
    """All that were predicted, each by a head that was fitted without its fold."""
    logits: Tensor
    folds: int


def assign_folds(
    labels: Rows, origins: Rows, domains: Rows, seen: Mask, by_name: bool, seed: int, params: HeadParameters
) -> Folds:
    """Makes folds of whole origins or, where the labels are of several domains, of whole domains."""
    known = labels != UNKNOWN
    if not known.any():
        return Folds(np.full(len(labels), UNKNOWN), origins, origins, known)
    if len(sources := np.unique(domains[known])) == 1:
        folds, units = folds_of(origins, labels, seen, params.folds, seed)
        if by_name and known.sum() >= 2 * params.folds:  # a name can stand in for the only label of its class
            folds = np.where(np.isin(units, units[known & (folds == UNKNOWN) & ~seen]), units % params.folds, folds)
        return Folds(folds, origins, units, known & (folds != UNKNOWN))
    units, scored = np.searchsorted(sources, domains), known & ~seen
    folds = np.where(np.isin(domains, sources), units % MOST_DOMAIN_FOLDS, UNKNOWN)
    for fold in np.unique(folds[scored]):  # a class that no other domain has cannot be learned from them
        rest = known & ~np.isin(origins, origins[folds == fold])
        scored &= (folds != fold) | (np.isin(labels, labels[rest]) & (len(np.unique(labels[rest])) > 1))
    return Folds(folds, origins, units, scored, by_domain=True)


def with_near_copies_joined(origins: Rows, features: Tensor, labels: Rows) -> Rows:
    """Joins the origins of labeled rows whose features are far nearer to each other than to any other's.

    That finds a scene again after it has moved too much for the pixels to be aligned.
    """
    if len(rows := np.flatnonzero(labels != UNKNOWN)) < 3:
        return origins
    cosines, others = nearest(normalize(features[rows]), MOST_NEAR_COPIES)
    first = np.arange(len(rows)).repeat(others.shape[1])
    pairs = Pairs(first, others.flatten().cpu().numpy(), (1 - cosines.flatten().double().cpu().numpy()).clip(min=0))
    return joined(origins, rows[standing_out(pairs, labels[rows], FARTHEST_NEAR_COPY, crowd=0)])


def cross_validate(
    fit: Fit, fit_labels_alone: Fit, features: Tensor, truth: Rows, folds: Folds, at_random: Mask
) -> CrossValidated | None:
    """Scores both fits. A model's picks are easier or harder than most, so rows picked `at_random` go first."""
    if not len(rows := np.flatnonzero(folds.scored)):
        return None
    only_random = bool((at_random & folds.scored).sum() >= FEWEST_AT_RANDOM)
    # A random pick that is the only label of its class is in no fold. Without that label, a head would have missed it.
    counted, right = at_random if only_random else folds.scored, np.zeros((2, len(truth)), bool)
    logits = [held_out_logits(each, features, folds) for each in (fit, fit_labels_alone)]
    right[:, rows] = torch.stack(logits).argmax(2).numpy() == truth[rows]
    accuracy, labels_alone = right[:, counted].mean(1).tolist()
    interval = accuracy_interval(right[0, counted], folds.units[counted])
    count = len(np.unique(folds.numbers[counted & folds.scored]))
    return CrossValidated(accuracy, interval, labels_alone, counted, only_random, rows, logits[0], count)


def held_out_logits(fit: Fit, features: Tensor, folds: Folds) -> Tensor:
    """Returns the logits [N, C] of the scored rows, each by a head that was fitted without its fold and origin."""
    numbers, places, logits = np.unique(folds.numbers[folds.scored]), [], []
    with progress("cross-validating", len(numbers), "folds") as bar:
        for fold in numbers:
            head = fit(~np.isin(folds.origins, folds.origins[folds.numbers == fold])).cpu()
            places.append(np.flatnonzero(folds.scored & (folds.numbers == fold)))
            logits.append(head(features[places[-1]].cpu()).detach())
            bar.advance()
    return torch.cat(logits)[np.concatenate(places).argsort()]


def accuracy_interval(right: Mask, units: Rows, weights: np.ndarray | None = None) -> tuple[float, float]:
    """Returns Clopper and Pearson's 95% interval. A unit's images that are right or wrong together count as fewer."""
    from scipy.special import betaincinv  # the quantile of a beta distribution

    shares = np.full(len(right), 1 / len(right)) if weights is None else weights / weights.sum()
    share = float(np.average(right, weights=shares))
    variance = np.square(np.bincount(units, shares * (right - share))).sum()
    count = 1 / np.square(np.bincount(units, shares)).sum()
    if variance > 1e-12:
        count = min(1 / (shares @ shares), share * (1 - share) / variance)
    hits, misses = share * count / FOLD_DEPENDENCE, (1 - share) * count / FOLD_DEPENDENCE
    low = betaincinv(hits, misses + 1, 0.025) if hits else 0
    return float(low), float(betaincinv(hits + 1, misses, 0.975) if misses else 1)
