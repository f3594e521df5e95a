"""Which images a labeling budget is best spent on.

Each pick raises most the sum, over a sample of unlabeled images, of each one's cosine with its nearest labeled or
picked image. An image weighs more where the head's two largest probabilities lie close together.
"""

import math

import numpy as np
from torch import Tensor

from lowland.data.images import Mask

MOST_CANDIDATES, MOST_PICKS_AMONG_THEM = 1500, 150
LEAST_DOUBT = 0.5  # the model may be sure of a whole cluster that no label has reached, and wrong


def most_useful(points: Tensor, decided: Mask, count: int, probabilities: Tensor | None = None) -> list[int]:
    """Returns up to `count` rows to label next, by greedy facility location. `points` are the smoothed features.

    Each pick lies near many unsure images, and nearer to them than any `decided` row or earlier pick does.
    """
    doubt, decided, picks = points.new_ones(len(points)), decided.copy(), list[int]()
    if probabilities is not None:
        best = probabilities.to(points).topk(2).values
        doubt = LEAST_DOUBT + 1 - (best[:, 0] - best[:, 1])
    while len(picks) < count and len(free := np.flatnonzero(~decided)):
        sample = free[:: math.ceil(len(free) / MOST_CANDIDATES)]
        cosines, own_doubt = points[sample] @ points[sample].T, doubt[sample]
        covered = cosines.new_zeros(len(sample))
        for some in points[np.flatnonzero(decided)].split(MOST_CANDIDATES) if decided.any() else ():
            covered = covered.maximum((some @ points[sample].T).amax(0))
        for _ in range(min(count - len(picks), len(sample), MOST_PICKS_AMONG_THEM)):
            gains = ((cosines - covered).clamp(min=0) @ own_doubt).cpu().numpy()
            pick = int(np.where(decided[sample], -1, gains).argmax())
            covered, decided[sample[pick]] = covered.maximum(cosines[pick]), True
            picks.append(int(sample[pick]))
    return picks
