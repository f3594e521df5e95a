"""What one decoding of an image tells: its hash, its likeness, its thumbnail, and what is odd about it."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image
from xxhash import xxh3_64_digest

from lowland.common.data.decoding import DECODING, DEPTH, FOURTH_BAND, PAGES, Depth, PixelRange, decode, fault_of
from lowland.common.utils import hardware
from lowland.common.utils.console import progress
from lowland.common.utils.store import Store

IMAGES_AT_ONCE = 512
THUMBNAIL = 32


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
            return scan_image(content, decode(content, pixel_range))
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
