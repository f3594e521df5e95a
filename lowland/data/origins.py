"""Images that share an origin. A model that has seen one knows the others, so no score may part them.

Near copies are among those: the same picture resized, compressed, cropped, mirrored or turned, or a moment later.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowland.data.images import UNKNOWN, Pixels, Rows, content_hash
from lowland.data.split import Split, kinds_of_origins, listed_twice, with_labels, without
from lowland.data.table import SPLITS, ImageTable
from lowland.utils.messages import counted, note, warn
from lowland.utils.store import Store

METHOD = 2  # raise it whenever other pairs would be found, so that the store forgets the old ones
# Copies differ little, and all other images differ GAP times as much, which keeps similar handwritten digits apart.
# Chosen on 15,000 images each of CIFAR-10 and MNIST, and on PACS, coffee leaves and solar cells.
MOST_DIFFERENCE, GAP = 0.05, 3.0
FEWEST_IN_A_CROWD = 12


class Traces(NamedTuple):
    """All by which some images are known to share an origin with others."""

    likeness: Rows
    marks: Sequence[tuple[str, ...]]
    thumbnails: Pixels
    labels: Rows

    @classmethod
    def of(cls, table: ImageTable, rows: Rows) -> "Traces":
        marks = [table.marks[row] for row in rows]
        return cls(table.likeness[rows], marks, table.thumbnails[rows], table.labels[rows])


def origins_of(traces: Traces, by_look: bool = True) -> Rows:
    """Returns a number for each image, which its copies, its near copies and all with one of its marks share."""
    _, first, kinds = np.unique(traces.likeness, return_index=True, return_inverse=True)
    links = [np.stack([np.arange(len(kinds)), first[kinds]])]
    holders: dict[str, int] = {}
    marked = [(row, holders.setdefault(mark, row)) for row, own in enumerate(traces.marks) for mark in own]
    links.append(np.array(marked, np.int64).reshape(-1, 2).T)
    if by_look:
        links.append(first[near_copies(traces.thumbnails[first], traces.labels[first])])
    return joined(np.arange(len(kinds)), np.concatenate(links, axis=1))


def joined(origins: Rows, links: Rows) -> Rows:
    """Returns the origins once the two images of each link [2, N] share one. Each is the least of those joined."""
    from scipy.sparse import coo_array, csgraph  # it takes a second to import

    graph = coo_array((np.ones(links.shape[1]), tuple(origins[links])), (origins.max() + 1,) * 2)
    components = csgraph.connected_components(graph, directed=False)[1]
    _, first, kinds = np.unique(components, return_index=True, return_inverse=True)
    return first[kinds][origins]


def related_to(table: ImageTable, others: Traces) -> np.ndarray:
    """Returns a mask of the table's images that share an origin with any of the `others`, from another table."""
    own = Traces.of(table, np.arange(len(table.hashes)))
    labels = np.concatenate([own.labels, np.full_like(others.labels, UNKNOWN)])
    likeness, thumbnails = (
        np.concatenate([own.likeness, others.likeness]),
        np.vstack([own.thumbnails, others.thumbnails]),
    )
    origins = origins_of(Traces(likeness, [*own.marks, *others.marks], thumbnails, labels))
    return np.isin(origins[: len(own.labels)], origins[len(own.labels) :])


def tell_of_origins(table: ImageTable, split: Split) -> None:
    """Says in one line how many images are kept together or left out, and warns of copies whose labels differ."""
    if table.is_benchmark:
        return
    sizes = np.bincount(table.origins[without(table.rows(*SPLITS), listed_twice(table, split.pool))])
    if len(shared := sizes[sizes > 1]):
        left_out = len(related_left_out(table, split))
        note(
            f"Keeping {shared.sum():,} images that share an origin ({kinds_of_origins(table)}) on one side of every "
            f"score, in groups of up to {shared.max():,}." + (f" That leaves out {left_out:,}." if left_out else "")
        )
    if pairs := conflicting_copies(table):
        first, second = map(table.name_of, pairs[0])
        images = counted(len(pairs), "image")
        warn(f"Another class has a copy of {images}, such as {first} and {second}. See `lowland check`.")


def related_left_out(table: ImageTable, split: Split) -> list[tuple[int, int]]:
    """Returns each image that has no role and shares an origin with a held-out one, with that one."""
    return _pairs(table.origins, without(table.rows(*SPLITS), split.rows), split.scored)


def conflicting_copies(table: ImageTable) -> list[tuple[int, int]]:
    """Returns the pairs of images that have the same pixels and different labels."""
    rows = with_labels(table, table.rows(*SPLITS))
    return [pair for pair in _pairs(table.likeness, rows, rows) if table.labels[pair[0]] != table.labels[pair[1]]]


def _pairs(keys: Rows, rows: Rows, others: Rows) -> list[tuple[int, int]]:
    """Pairs each of `rows` with the first of the `others` that has its key, if any has."""
    first = dict(zip(keys[others[::-1]].tolist(), others[::-1].tolist(), strict=True))
    return [(row, first[key]) for row, key in zip(rows.tolist(), keys[rows].tolist(), strict=True) if key in first]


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
        from lowland.data.look_alikes import look_alikes  # its libraries are slow to import

        stored = look_alikes(thumbnails).tobytes()
        store.write({key: stored})
    first, second, difference = np.frombuffer(stored).reshape(3, -1)
    return standing_out(Pairs(first.astype(np.int64), second.astype(np.int64), difference), labels)


def standing_out(pairs: Pairs, labels: Rows, most: float = MOST_DIFFERENCE, crowd: int = FEWEST_IN_A_CROWD) -> Rows:
    """Returns the pairs [2, N] within each cluster that lies GAP times as far from the rest as its images lie apart.

    This is Lowe's ratio test, on the clusters of single linkage. Handwritten ones shade into each other, and so leave
    no gap. A `crowd` that holds most of a class is how that class looks, as on a factory's belt, and is no picture.
    """
    from scipy.cluster.hierarchy import DisjointSet  # it takes a second to import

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
