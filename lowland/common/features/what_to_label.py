"""Which images a labeling budget is best spent on."""

import math
import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn.functional import normalize

from lowland.common.data.images import Rows
from lowland.common.features.graph import smoothed_features
from lowland.common.features.other import nearest_cosine

FEWEST_AXES = 8
MOST_CANDIDATES = 1500
LEAST_DOUBT = 0.5  # the model may be sure of a whole cluster that no label has reached, and wrong


def choose(features: Tensor, labeled: Tensor, count: int, seed: int, weights: Tensor | None = None) -> Rows:
    """Returns the central image of each of the `count` heaviest clusters that have no `labeled` one, heaviest first.

    After TypiClust (Hacohen et al., arXiv 2202.02794), and with entropies as `weights`, CLUE (arXiv 2010.08666).
    """
    if len(features) == 1:  # which has no neighbor
        return np.arange(1)
    clusters, is_labeled = count + int(labeled.sum()), labeled.numpy()
    points = smoothed_features(features, max(2, clusters // 4))
    # The leading axes count equally, so that a small class gets a cluster as a large one does.
    axes = torch.linalg.svd(points - points.mean(0), full_matrices=False).U[:, : max(FEWEST_AXES, clusters // 2)]
    coordinates, masses = normalize(axes).cpu().numpy(), None if weights is None else weights.numpy() + 1e-6
    with warnings.catch_warnings(action="ignore"):  # that equal images leave some clusters empty
        found = KMeans(clusters, random_state=seed % 2**32).fit(coordinates, sample_weight=masses)
    distances = np.linalg.norm(coordinates - found.cluster_centers_[found.labels_], axis=1)
    heaviest_first = np.lexsort((distances, found.labels_, -np.bincount(found.labels_, masses)[found.labels_]))
    free = heaviest_first[~is_labeled[heaviest_first]]
    first_of_its_cluster = np.diff(found.labels_[free], prepend=-1) != 0
    central = first_of_its_cluster & ~np.isin(found.labels_[free], found.labels_[is_labeled])
    return np.concatenate([free[central], free[~central]])[:count]


def most_useful(points: Tensor, probabilities: Tensor, decided: Tensor, count: int) -> list[int]:
    """Returns up to `count` rows to label next. Unlike `choose`, it is quick enough to run after every few labels.

    Each pick lies near many unsure images, and nearer to them than any `decided` row or earlier pick does.
    `points` are the smoothed features.
    """
    best = probabilities.topk(2).values
    doubt = LEAST_DOUBT + 1 - (best[:, 0] - best[:, 1])
    covered = nearest_cosine(points, decided.to(points.device)).clamp(min=0)
    covered[decided] = 1
    sample = torch.arange(0, len(points), math.ceil(len(points) / MOST_CANDIDATES), device=points.device)
    cosines, is_free, picks = points[sample] @ points[sample].T, covered[sample] < 1, list[int]()
    covered, doubt = covered[sample], doubt[sample]
    while len(picks) < count and is_free.any():
        gains = (cosines - covered).clamp(min=0) @ doubt
        pick = gains.masked_fill(~is_free, -1).argmax()
        covered, is_free[pick] = covered.maximum(cosines[pick]), False
        picks.append(int(sample[pick]))
    return picks
