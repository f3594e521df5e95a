"""Finds the images that show the same picture: resized, compressed, cropped, mirrored or turned, or a moment later.

A pair that looks alike counts only where it stands out from its surroundings.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from lowland.common.data.images import Pixels, Rows
from lowland.common.data.scan import content_hash
from lowland.common.utils.store import Store

METHOD = 2  # raise it whenever other pairs would be found, so that the store forgets the old ones
# Chosen on 15,000 images each of CIFAR-10 and MNIST, and on PACS, coffee leaves and solar cells.
MOST_DIFFERENCE, GAP = 0.05, 3.0
FEWEST_IN_A_CROWD = 12


class Pairs(NamedTuple):
    """Images that look alike."""

    first: Rows
    second: Rows
    difference: NDArray[np.float64]
    """One less the correlation of their details, once they are aligned."""


def near_copies(thumbnails: Pixels, labels: Rows) -> Rows:
    """Returns pairs [2, N] of near copies. No two `thumbnails` are of the same pixels, and `labels` may be UNKNOWN."""
    store, key = Store("pairs", METHOD), content_hash(np.ascontiguousarray(thumbnails).data)
    if (stored := store.read([key]).get(key)) is None:
        from lowland.common.data.look_alikes import look_alikes  # its libraries are slow to import

        stored = look_alikes(thumbnails).tobytes()
        store.write({key: stored})
    first, second, difference = np.frombuffer(stored).reshape(3, -1)
    return standing_out(Pairs(first.astype(np.int64), second.astype(np.int64), difference), labels)


def standing_out(pairs: Pairs, labels: Rows, most: float = MOST_DIFFERENCE, crowd: int = FEWEST_IN_A_CROWD) -> Rows:
    """Returns the pairs [2, N] within each cluster that lies GAP times as far from the rest as its images lie apart.

    This is Lowe's ratio test, on the clusters of single linkage. Handwritten ones shade into each other, and so leave
    no gap. A `crowd` that holds most of a class is how that class looks, as on a factory's belt, and is no picture.
    """
    clusters, sizes = DisjointSet(np.union1d(pairs.first, pairs.second).tolist()), np.bincount(labels + 1)
    widths: dict[int, float] = {}  # of each cluster that is not yet judged, by its root
    found = [np.zeros((2, 0), np.int64)]

    def judge(root: int, distance: float) -> None:
        if root in widths and distance >= GAP * widths.pop(root):
            members = np.array(sorted(clusters.subset(root)))
            counts = np.bincount(labels[members] + 1, minlength=len(sizes))
            if len(members) < crowd or (counts <= sizes / 2).all():
                found.append(np.stack([members, np.full_like(members, members[0])]))

    for place in np.argsort(pairs.difference, kind="stable"):
        first, second, difference = clusters[pairs.first[place]], clusters[pairs.second[place]], pairs.difference[place]
        if first != second:
            judge(first, difference)
            judge(second, difference)
            if difference <= most:
                clusters.merge(first, second)
                widths[clusters[first]] = difference
    for root in list(widths):
        judge(root, np.inf)
    return np.concatenate(found, axis=1)
