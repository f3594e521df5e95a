"""Stored images, decoded one at a time when they are needed."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]
Rows = NDArray[np.int64]
UNLABELED = -1


class Images(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def stored(self, row: int) -> bytes:
        """The image as it is kept, which is what a fingerprint covers."""

    @abstractmethod
    def open(self, row: int) -> Image.Image: ...


class Arrays(Images):
    """Images held as one array of shape [N, H, W] or [N, H, W, 3]."""

    def __init__(self, pixels: Pixels) -> None:
        self.pixels = pixels

    def __len__(self) -> int:
        return len(self.pixels)

    def stored(self, row: int) -> bytes:
        return self.pixels[row].tobytes()

    def open(self, row: int) -> Image.Image:
        return Image.fromarray(self.pixels[row])


class Joined(Images):
    def __init__(self, pieces: Sequence[Images]) -> None:
        self.pieces = pieces
        self.starts = list(accumulate(map(len, pieces), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def stored(self, row: int) -> bytes:
        piece, row = self._locate(row)
        return piece.stored(row)

    def open(self, row: int) -> Image.Image:
        piece, row = self._locate(row)
        return piece.open(row)

    def _locate(self, row: int) -> tuple[Images, int]:
        index = bisect_right(self.starts, row) - 1
        return self.pieces[index], int(row - self.starts[index])


@dataclass
class Shelf:
    """One part of a source, such as its test images. `labels` index `classes`, or are UNLABELED."""

    images: Images
    labels: Rows
    classes: list[str] = field(default_factory=list)
    gray: bool = False


Source = dict[str, Shelf]
"""By part: train, val, test and unlabeled."""
