"""Cross-validation of any way to fit a head."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import normalize

from lowland.common.data.images import Rows
from lowland.common.features.graph import nearest
from lowland.common.utils.console import progress

FOLD_DEPENDENCE = 1.3  # folds share training images, so their mean varies more (Bates et al., arXiv 2104.00673)

FEWEST_AT_RANDOM = 10  # labeled images that no model picked, for a run to be scored on those alone
MOST_TWINS = 4
FARTHEST_TWINS = 0.15  # one less the cosine
Mask = NDArray[np.bool_]


def cross_validated(
    fit: Callable[[Mask], nn.Linear], features: Tensor, folds: Rows, origins: Rows, scored: Mask
) -> Tensor:
    """Returns the logits [N, C] of the `scored` rows, each by a head that was fitted without its fold and origin.

    Args:
        fit: Fits a head to the rows that a mask keeps.
        folds: Each row's fold. A row whose fold is UNKNOWN is always fitted to, and must not be scored.
    """
    numbers, places, logits = np.unique(folds[scored]), [], []
    with progress("cross-validating", len(numbers), "folds") as bar:
        for fold in numbers:
            head = fit(~np.isin(origins, origins[folds == fold])).cpu()
            places.append(np.flatnonzero(scored & (folds == fold)))
            logits.append(head(features[places[-1]].cpu()).detach())
            bar.advance()
    return torch.cat(logits)[np.concatenate(places).argsort()]


def twins(features: Tensor, labels: Rows) -> Rows:
    """Returns pairs [2, N] of images whose features are far nearer to each other than to any other's.

    That finds a scene again after it has moved too much for the pixels to be aligned.
    """
    from lowland.common.data.near_copies import Pairs, standing_out  # it takes a second to import

    cosines, others = nearest(normalize(features), MOST_TWINS)
    first = np.arange(len(features)).repeat(others.shape[1])
    pairs = Pairs(first, others.flatten().cpu().numpy(), (1 - cosines.flatten().double().cpu().numpy()).clip(min=0))
    return standing_out(pairs, labels, FARTHEST_TWINS, crowd=0)


def accuracy_interval(right: Mask, units: Rows) -> tuple[float, float]:
    """Returns Clopper and Pearson's 95% interval. A unit's images that are right or wrong together count as fewer."""
    from scipy.special import betaincinv  # the quantile of a beta distribution

    share, sizes = right.mean(), np.bincount(units)
    variance = np.square(np.bincount(units, right - share)).sum() / len(right) ** 2
    count = min(len(right), share * (1 - share) / variance) if variance > 1e-12 else len(right) ** 2 / (sizes @ sizes)
    hits, misses = share * count / FOLD_DEPENDENCE, (1 - share) * count / FOLD_DEPENDENCE
    low = betaincinv(hits, misses + 1, 0.025) if hits else 0
    return float(low), float(betaincinv(hits + 1, misses, 0.975) if misses else 1)
