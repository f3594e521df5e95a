"""Finds the pairs of images that look alike, and measures how far they differ.

A perceptual hash alone loses a cropped copy, and takes any two handwritten ones for copies. So the coefficients of
pHash only propose pairs, and each pair is then aligned and compared.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count, product
from typing import NamedTuple

import cv2
import faiss
import numpy as np
from numpy.typing import NDArray
from scipy.fft import idctn

from lowland.data.images import THUMBNAIL, Pixels
from lowland.utils import hardware
from lowland.utils.messages import progress

Floats = NDArray[np.float32]
FREQUENCIES = 8
CANDIDATES, LEAST_LIKENESS = 4, 0.8
CELL, CELLS_SEARCHED = 256, 3  # so that an image is held against as many others, however large the set
IMAGES_AT_ONCE = 512
ALL_PIXELS = np.ones((THUMBNAIL, THUMBNAIL), np.uint8)
_RIM = np.sin(np.pi * (np.arange(THUMBNAIL, dtype=np.float32) + 0.5) / THUMBNAIL)
_SHARES = _RIM**2 / (_RIM @ _RIM)
WINDOW = np.outer(_RIM, _RIM)  # the rim counts least, since that is what crops and tilts change


class Framing(NamedTuple):
    """The part of an image that a copy shows. An image is such a part of its padded copy too."""

    width: float
    height: float
    tilt: float = 0
    """In degrees."""
    shift: tuple[float, float] = (0, 0)
    """In pixels of the thumbnail."""


FRAMINGS = [
    Framing(1, 1),
    Framing(0.75, 0.75),
    *(Framing(0.9, 0.9, tilt) for tilt in (-24, -8, 8, 24)),
    *(Framing(0.87, 0.87, shift=(x, y)) for x, y in product((-1.8, 0, 1.8), repeat=2)),
    *(Framing(0.75, 1, shift=(x, 0)) for x in (-4, 0, 4)),
    *(Framing(1, 0.75, shift=(0, y)) for y in (-4, 0, 4)),
    Framing(0.56, 1),
    Framing(1, 0.56),
]


def look_alikes(thumbnails: Pixels) -> NDArray[np.float64]:
    """Compares each image with its few likeliest copies. Returns [3, N]: each pair's two rows, and its difference."""
    cv2.setNumThreads(0)
    starts = range(0, len(thumbnails), IMAGES_AT_ONCE)
    index = _index(np.concatenate([_keys(thumbnails[start:][:IMAGES_AT_ONCE], _bases()[:1])[:, 0] for start in starts]))

    def difference(candidate: tuple[int, int, int]) -> float:
        row, other, view = candidate
        return _difference(thumbnails[row].astype(np.float32), thumbnails[other].astype(np.float32), _views()[view])

    found: list[tuple[int, int, float]] = []
    with progress("looking for copies", len(thumbnails), "images") as bar, ThreadPoolExecutor(hardware.cores()) as pool:
        for start in starts:
            keys = _keys(thumbnails[start:][:IMAGES_AT_ONCE], _bases())
            candidates = _candidates(index, keys, start)
            differences = pool.map(difference, candidates)
            found += [(row, other, each) for (row, other, _), each in zip(candidates, differences, strict=True)]
            bar.advance(len(keys))
    return np.array(found, np.float64).reshape(-1, 3).T


def _index(keys: Floats) -> faiss.Index:
    width, cells = keys.shape[1], len(keys) // CELL
    index = faiss.index_factory(width, f"IVF{cells},Flat" if cells > 16 else "Flat", faiss.METRIC_INNER_PRODUCT)
    if isinstance(index, faiss.IndexIVF):
        index.nprobe = CELLS_SEARCHED
    index.train(keys)
    index.add(keys)
    return index


def _candidates(index: faiss.Index, keys: Floats, start: int) -> list[tuple[int, int, int]]:
    """Returns each image's row, with that of a likely copy and the view that it has. `keys` are [N, views, D]."""
    likeness, others = index.search(keys.reshape(-1, keys.shape[2]), CANDIDATES)
    candidates = []
    for row, own, rows in zip(count(start), likeness.reshape(len(keys), -1), others.reshape(len(keys), -1)):
        places = np.flatnonzero((own >= LEAST_LIKENESS) & (rows != row))
        places = places[np.argsort(-own[places], kind="stable")]
        best_of_each = places[np.sort(np.unique(rows[places], return_index=True)[1])]
        candidates += [(row, int(rows[place]), place // CANDIDATES) for place in best_of_each[:CANDIDATES]]
    return candidates


def _keys(thumbnails: Pixels, bases: Floats) -> Floats:
    """Returns the lowest frequencies [N, views, D] of the images in each view, at length 1."""
    keys = np.tensordot(thumbnails.reshape(len(thumbnails), -1).astype(np.float32), bases, axes=(1, 1))
    return keys / np.linalg.norm(keys, axis=2, keepdims=True).clip(min=1)


@cache
def _views() -> Floats:
    """Returns the affine maps [views, 2, 3] from a copy to its original: each framing, at each turn and mirrored."""
    center, views = np.full(2, (THUMBNAIL - 1) / 2), []
    for (width, height, tilt, shift), turn, mirror in product(FRAMINGS, (0, 90, 180, 270), (1, -1)):
        linear = np.diag([width, height]) @ cv2.getRotationMatrix2D((0, 0), turn + tilt, 1)[:, :2] * [mirror, 1]
        views.append(np.column_stack([linear, center + shift - linear @ center]))
    return np.array(views, np.float32)


@cache
def _bases() -> Floats:
    """Returns the cosine waves [views, pixels, D] as each view lays them over the original."""
    impulses = np.eye(FREQUENCIES**2).reshape(-1, FREQUENCIES, FREQUENCIES)
    waves = idctn(impulses, s=(THUMBNAIL, THUMBNAIL), axes=(1, 2), norm="ortho") * WINDOW
    waves = np.ascontiguousarray(waves.transpose(1, 2, 0), np.float32)
    waves -= cv2.GaussianBlur(waves, (0, 0), 5)
    bases = np.stack([cv2.warpAffine(waves, view, WINDOW.shape).reshape(WINDOW.size, -1) for view in _views()])
    return bases - bases.mean(1, keepdims=True)


def _difference(original: Floats, copy: Floats, view: Floats) -> float:
    """Aligns the two from `view` on (Evangelidis and Psarakis, 2008), and compares their details."""
    try:
        until = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3
        aligned = cv2.findTransformECC(copy, original, view.copy(), cv2.MOTION_AFFINE, until, ALL_PIXELS, 3)[1]
    except cv2.error:  # it did not converge
        aligned = view
    flags, wanted = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, _details(copy)
    seen = (cv2.warpAffine(original, each, copy.shape, None, flags, cv2.BORDER_REPLICATE) for each in (view, aligned))
    return max(0.0, 1 - max(float(_details(each) @ wanted) for each in seen))


def _details(image: np.ndarray) -> Floats:
    """Returns the image without its noise and its shading, as a vector of length 1. A blank one stays short."""
    details = cv2.GaussianBlur(image, (0, 0), 0.8) - cv2.GaussianBlur(image, (0, 0), 2.5)
    # Lines across the whole image are frames, bars and horizons, which many different images share.
    details -= details @ _SHARES[:, None]
    details -= _SHARES @ details
    weighted = (details * WINDOW).ravel()
    return weighted / max(np.linalg.norm(weighted), 1)
