"""Images that share an origin. A model that has seen one knows the others, so no score may part them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowland.common.data.images import UNKNOWN, Pixels, Rows
from lowland.common.data.table import ImageTable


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
        from lowland.common.data.near_copies import near_copies  # its libraries take a second to import

        links.append(first[near_copies(traces.thumbnails[first], traces.labels[first])])
    return joined(np.arange(len(kinds)), np.concatenate(links, axis=1))


def joined(origins: Rows, links: Rows) -> Rows:
    """Returns the origins once the two images of each link [2, N] share one. Each is its first image's place."""
    from scipy.sparse import coo_array, csgraph  # it takes a second to import

    graph = coo_array((np.ones(links.shape[1]), tuple(origins[links])), (origins.max() + 1,) * 2)
    components = csgraph.connected_components(graph, directed=False)[1][origins]
    _, first, kinds = np.unique(components, return_index=True, return_inverse=True)
    return first[kinds]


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
