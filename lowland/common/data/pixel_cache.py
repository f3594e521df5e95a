"""Decoded images on the disk, so that each is decoded once for all steps, processes and runs."""

import hashlib
import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from lowland.common.data.catalog import Catalog
from lowland.common.data.images import Pixels, Rows
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.utils.stored import cache_folder

MOST_BYTES = 32 * 2**30  # of all data sets together
DECODING = 1  # raise it whenever an image would decode to other pixels
HEADER = 3  # words: the image's own height and width, and a checksum


class Decoded(NamedTuple):
    pixels: Tensor
    """[N, side, side, C] bytes."""
    sizes: Tensor
    """[N, 2], each image's height and width before it was resized."""


class PixelCache:
    """A record for each row, written when the row is first read. Processes need no lock, since all write the same."""

    def __init__(self, catalog: Catalog, preprocessing: Preprocessing, side: int | None = None) -> None:
        """Images are squashed to the model's square or, given a `side`, only shrunk to fit its top left corner."""
        self.catalog = catalog
        self.preprocessing = preprocessing
        self.side = side
        self.shape = side or preprocessing.size, side or preprocessing.size, preprocessing.channels
        self.record_bytes = 8 * HEADER + int(np.prod(self.shape))
        about = repr((DECODING, PIL.__version__, preprocessing.shape, side)).encode()
        name = hashlib.sha256(about + catalog.hashes.tobytes()).hexdigest()[:32]
        self.path = cache_folder() / f"pixels-{name}.bin"
        with suppress(OSError):
            _make_room(self.path, len(catalog.hashes) * self.record_bytes)

    def read(self, rows: Rows) -> Decoded:
        """What the file lacks, or has damaged, is decoded. So with no file, or a full disk, it is only slower."""
        pixels, headers = np.empty((len(rows), *self.shape), np.uint8), np.zeros((len(rows), HEADER), np.uint64)
        places, file = (rows * self.record_bytes).tolist(), None
        with ExitStack() as stack:
            with suppress(OSError):
                file = stack.enter_context(self.path.open("r+b", buffering=0)).fileno()
                for header, image, place in zip(headers, pixels, places, strict=True):
                    os.preadv(file, [header.data, image.data], place)
            for index in np.flatnonzero((headers[:, 0] == 0) | (headers[:, 2] != _checksums(rows, headers, pixels))):
                one = slice(index, index + 1)
                headers[index, :2] = self._decode(rows[index], pixels[index])
                headers[one, 2] = _checksums(rows[one], headers[one], pixels[one])
                if file is not None:
                    with suppress(OSError):
                        os.pwritev(file, [headers[index], pixels[index]], places[index])
        return Decoded(torch.from_numpy(pixels), torch.from_numpy(headers[:, :2].astype(np.int64)))

    def _decode(self, row: int, into: Pixels) -> tuple[int, int]:
        with self.catalog.naming_faults(row):
            image = self.catalog.images.open(row, at_least=2 * self.preprocessing.size)
            height, width = image.height, image.width
            if self.side:
                into.fill(0)
                image = image.resize((min(width, self.side), min(height, self.side)), Image.Resampling.BOX)
            decoded = self.preprocessing.pixels(image, resize=not self.side)
        into[: decoded.shape[0], : decoded.shape[1]] = decoded
        return height, width


def _checksums(rows: Rows, headers: NDArray[np.uint64], pixels: Pixels) -> NDArray[np.uint64]:
    """It finds a record that was never written, or only in part, at the speed of memory."""
    flat = pixels.reshape(len(pixels), int(np.prod(pixels.shape[1:])))
    whole = flat.shape[1] // 8 * 8
    words = flat[:, :whole].view(np.uint64), flat[:, whole:], headers[:, :2], rows[:, None] + 1
    return np.sum([each.sum(1, dtype=np.uint64) for each in words], axis=0)


def _make_room(path: Path, size: int) -> None:
    """Creates the file if it will fit, and deletes those that were used longest ago."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() and size > min(MOST_BYTES, shutil.disk_usage(path.parent).free // 2):
        return
    path.touch(0o600)  # the images may be private
    others = [(other.stat(), other) for other in path.parent.glob("pixels-*.bin") if other != path]
    for status, other in sorted(others, key=lambda pair: -pair[0].st_mtime):
        size += status.st_size
        if size > MOST_BYTES:
            other.unlink()
