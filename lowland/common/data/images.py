"""Stored images, decoded one at a time when they are needed."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lowland.common.data.decoding import PixelRange, decode
from lowland.common.data.scan import Scanned, scan_files, scan_image

Pixels = NDArray[np.uint8]
Rows = NDArray[np.int64]
UNKNOWN = -1  # in place of an image's class, domain or group


class Images(ABC):
    suits_threads = True
    """Whether several threads may open its images at once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        """Decodes an image. Given `at_least`, it may come out smaller, down to that side."""

    @abstractmethod
    def scan(self) -> list[Scanned]: ...

    def name(self, row: int) -> str:
        """Returns its file's path, or nothing where it never was a file."""
        return ""


@dataclass
class Arrays(Images):
    """Images held as one array of shape [N, H, W] or [N, H, W, 3]."""

    pixels: Pixels

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        return Image.fromarray(self.pixels[row])

    def scan(self) -> list[Scanned]:
        return self._scans

    @cached_property
    def _scans(self) -> list[Scanned]:
        return [scan_image(image.tobytes(), Image.fromarray(image)) for image in self.pixels]


class Encoded(Images):
    """Images that are kept as the bytes of a file."""

    pixel_range: PixelRange

    @abstractmethod
    def content(self, row: int) -> bytes: ...

    @abstractmethod
    def stamps(self) -> list[str]:
        """Returns for each image a text that is quick to get, and changes when the image does."""

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        return decode(self.content(row), self.pixel_range, at_least)

    def scan(self) -> list[Scanned]:
        return scan_files(self.content, self.stamps(), self.pixel_range)


@dataclass
class Files(Encoded):
    paths: Sequence[str]
    pixel_range: PixelRange

    def __len__(self) -> int:
        return len(self.paths)

    def content(self, row: int) -> bytes:
        return Path(self.paths[row]).read_bytes()

    def name(self, row: int) -> str:
        return self.paths[row]

    def stamps(self) -> list[str]:
        return [stamp_of(path) for path in self.paths]


def stamp_of(path: str) -> str:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return path
    return f"{path} {status.st_ino} {status.st_size} {status.st_ctime_ns}"


class Joined(Images):
    """Several sets of images, one after the other or, given `order`, those at these places among them."""

    def __init__(self, pieces: Sequence[Images], order: Rows | None = None) -> None:
        self.pieces = pieces
        self.suits_threads = all(piece.suits_threads for piece in pieces)
        self.starts = list(accumulate(map(len, pieces), initial=0))
        self.order = np.arange(self.starts[-1]) if order is None else order

    def __len__(self) -> int:
        return len(self.order)

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        piece, row = self.locate(row)
        return piece.open(row, at_least)

    def scan(self) -> list[Scanned]:
        scans = [each for piece in self.pieces for each in piece.scan()]
        return [scans[place] for place in self.order]

    def name(self, row: int) -> str:
        piece, row = self.locate(row)
        return piece.name(row)

    def locate(self, row: int) -> tuple[Images, int]:
        """Returns the set that holds a row, and its row there."""
        place = int(self.order[row])
        index = bisect_right(self.starts, place) - 1
        return self.pieces[index], place - self.starts[index]
