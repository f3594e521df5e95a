"""Whether mirrored images still belong to their classes."""

import re

import numpy as np

from lowland.data.images import Rows
from lowland.data.table import ImageTable
from lowland.utils.messages import note

OPPOSITES = (
    ("l", "r"),
    ("od", "os"),  # the eyes
    ("east", "west"),
    ("b", "d"),
    ("p", "q"),
    ("cw", "ccw"),
    ("clockwise", "counterclockwise"),
    ("clockwise", "anticlockwise"),
)
MOST_IMAGES = 2000
LEAST_FALL, LEAST_Z = 0.4, 3.3  # of a class's recall, and in McNemar's test
FEWEST_LOST = 4


def mirroring_swaps_classes(table: ImageTable, labeled: Rows) -> bool:
    """Whether two classes are named as each other's mirror image, or a class's images look like another's in one."""
    if swapped := _named_as_opposites(table.classes) or _lost_in_a_mirror(table, labeled):
        note(f"Not mirroring the images, since that may take '{swapped}' for another class.")
    return bool(swapped)


def _named_as_opposites(classes: list[str]) -> str | None:
    words = {name: re.findall(r"[a-z]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()) for name in classes}
    known, lowered = set(map(tuple, words.values())), set(map(str.lower, classes))
    for name, own in words.items():
        if "left" in name.lower() and name.lower().replace("left", "right") in lowered:
            return name
        for one, other in OPPOSITES:
            if one in own and tuple(other if word == one else word for word in own) in known:
                return name
    return None


def _lost_in_a_mirror(table: ImageTable, labeled: Rows) -> str | None:
    """Returns a class that the nearest labeled thumbnail finds far less often for its mirrored images."""
    rows = np.random.RandomState(0).permutation(labeled)[:MOST_IMAGES]
    labels, pixels = table.labels[rows], table.thumbnails[rows].astype(np.float32)
    pixels -= pixels.mean((1, 2), keepdims=True)
    pixels /= np.linalg.norm(pixels, axis=(1, 2), keepdims=True) + 1e-6
    is_related = table.origins[rows, None] == table.origins[rows]

    def is_found(queries: np.ndarray) -> np.ndarray:
        products = queries.reshape(len(rows), -1) @ pixels.reshape(len(rows), -1).T
        return labels[np.where(is_related, -1, products).argmax(1)] == labels

    plain, mirrored = is_found(pixels), is_found(pixels[:, :, ::-1])
    lost, won = np.bincount(labels, plain & ~mirrored), np.bincount(labels, mirrored & ~plain)
    falls = (lost - won >= LEAST_FALL * np.bincount(labels)) & (lost - won > LEAST_Z * np.sqrt(lost + won))
    falls |= (lost >= FEWEST_LOST) & (lost >= 0.8 * np.bincount(labels))  # few labels cannot reach that z
    return table.classes[falls.argmax()] if falls.any() else None
