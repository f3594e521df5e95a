"""Stored images, which are decoded when they are needed, and the scan of each: its hashes and its thumbnail."""

import hashlib
import json
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from xxhash import xxh3_64_digest

from lowland.data.decoding import DECODING, DEPTH, FOURTH_BAND, PAGES, Depth, PixelRange, decode, fault_of
from lowland.utils import hardware
from lowland.utils.messages import progress
from lowland.utils.store import Store

IMAGES_AT_ONCE = 512
THUMBNAIL = 32
Pixels = NDArray[np.uint8]
Rows = NDArray[np.int64]
Mask = NDArray[np.bool_]
UNKNOWN = -1  # in place of an image's class, domain or group


class Scanned(NamedTuple):
    hash: int
    """Of the image as it is stored, which tells it from every other wherever it lies."""
    likeness: int
    """Equal for images with the same pixels, whatever their format or metadata."""
    thumbnail: bytes = bytes(THUMBNAIL**2)
    """A small gray square, by which near copies are found."""
    depth: Depth | None = None
    fourth_band: bool = False
    pages: bool = False
    fault: str = ""
    """Why it is unreadable."""


def content_hash(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def likeness_of(pixels: np.ndarray) -> int:
    """Hashes [H, W] or [H, W, 3] bytes. A gray image equals its copy in color."""
    colors = pixels if pixels.ndim == 3 else pixels.repeat(3)
    return int.from_bytes(xxh3_64_digest(colors.tobytes(), seed=len(pixels)), signed=True)


def scan_image(content: bytes, image: Image.Image) -> Scanned:
    thumbnail = image.convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR).tobytes()
    oddities = image.info.get(DEPTH), FOURTH_BAND in image.info, PAGES in image.info
    return Scanned(content_hash(content), likeness_of(np.asarray(image)), thumbnail, *oddities)


def scan_files(read: Callable[[int], bytes], stamps: Sequence[str], pixel_range: PixelRange) -> list[Scanned]:
    """Scans encoded images, of which `read` gives one. Each is decoded again only when its stamp has changed."""
    store = Store("scans", DECODING, pixel_range, Scanned._fields)
    keys = [content_hash(stamp.encode(errors="surrogateescape")) for stamp in stamps]
    scans = {key: _unpacked(value) for key, value in store.read(keys).items()}
    missing = [row for row, key in enumerate(keys) if key not in scans]

    def scan(row: int) -> Scanned:
        content = None
        try:
            content = read(row)
            return scan_image(content, decode(content, pixel_range, in_srgb=False))  # runs store these hashes
        except Exception as error:  # a decoder may raise anything at a damaged file
            return Scanned(0 if content is None else content_hash(content), keys[row], fault=fault_of(error))

    with progress("checking images", len(missing), "images") as bar, ThreadPoolExecutor(hardware.cores()) as pool:
        for start in range(0, len(missing), IMAGES_AT_ONCE):
            rows = missing[start : start + IMAGES_AT_ONCE]
            new = {keys[row]: each for row, each in zip(rows, pool.map(scan, rows), strict=True)}
            # A fault may pass, as when memory was short, so it is not kept.
            store.write({key: _packed(each) for key, each in new.items() if not each.fault})
            scans |= new
            bar.advance(len(rows))
    return [scans[key] for key in keys]


def _packed(scan: Scanned) -> bytes:
    return scan.thumbnail + json.dumps(scan._replace(thumbnail=None)).encode()  # type: ignore[arg-type]


def _unpacked(entry: bytes) -> Scanned:
    scan = Scanned(*json.loads(entry[THUMBNAIL**2 :]))
    return scan._replace(thumbnail=entry[: THUMBNAIL**2], depth=scan.depth and Depth(*scan.depth))


def stacked_thumbnails(thumbnails: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL, THUMBNAIL)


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
