"""Decoded images on the disk, so that each is decoded once for all steps, processes and runs."""

import hashlib
import math
import os
import shutil
import struct
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import PIL
import torch
from PIL import Image
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lowland.common.data.images import Pixels, Rows
from lowland.common.data.preprocessing import Preprocessing, sides
from lowland.common.data.table import ImageTable
from lowland.common.utils.stored import cache_folder

MOST_BYTES = 32 * 2**30  # of all data sets together
DECODING = 1  # raise it whenever an image would decode to other pixels
HEADER = struct.Struct("<IIQ")  # the image's own height and width, and a checksum
NO_FILE = -1  # a descriptor on which every call fails

Record: TypeAlias = tuple[tuple[int, int], Pixels]


class Decoded(NamedTuple):
    pixels: Tensor
    """[N, H, W, C] bytes."""
    sizes: Tensor
    """[N, 2], each image's height and width before it was resized."""


class PixelCache:
    """A record for each row, written when the row is first read. Processes need no lock, since all write the same."""

    def __init__(self, table: ImageTable, preprocessing: Preprocessing, side: int | None = None) -> None:
        """Images are squashed to the model's size or, given a `side`, only shrunk to fit its top left corner."""
        self.table = table
        self.preprocessing = preprocessing
        self.side = side
        self.shape = *sides(side or preprocessing.size), preprocessing.channels
        self.record_bytes = HEADER.size + math.prod(self.shape)
        about = repr((DECODING, PIL.__version__, preprocessing.shape, side)).encode()
        name = hashlib.sha256(about + table.hashes.tobytes()).hexdigest()[:32]
        self.path = cache_folder() / f"pixels-{name}.bin"
        with suppress(OSError):
            _make_room(self.path, len(table.hashes) * self.record_bytes)

    def read(self, rows: Rows) -> Decoded:
        """What the file lacks, or has damaged, is decoded. So with no file, or a full disk, it is only slower."""
        with ExitStack() as stack:
            file = NO_FILE
            with suppress(OSError):
                file = stack.enter_context(self.path.open("r+b", buffering=0)).fileno()
            records = [self._stored(file, row) or self._decode(file, row) for row in rows.tolist()]
        sizes = np.array([size for size, _ in records], np.int64).reshape(-1, 2)
        # No larger than the batch needs, since these bytes are copied three more times on their way to a GPU.
        size = min(self.side, int(sizes.max(initial=1))) if self.side else self.preprocessing.size
        pixels = np.zeros((len(rows), *sides(size), self.preprocessing.channels), np.uint8)
        for into, (_, image) in zip(pixels, records, strict=True):
            into[: image.shape[0], : image.shape[1]] = image
        return Decoded(torch.from_numpy(pixels), torch.from_numpy(sizes))

    def _kept_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (min(height, self.side), min(width, self.side), self.shape[2]) if self.side else self.shape

    def _stored(self, file: int, row: int) -> Record | None:
        place = row * self.record_bytes
        try:
            height, width, checksum = HEADER.unpack(os.pread(file, HEADER.size, place))
            shape = self._kept_shape(height, width)
            content = os.pread(file, math.prod(shape), place + HEADER.size) if height else b""
        except (OSError, struct.error):
            return None
        if checksum != _checksum(row, height, width, content):
            return None
        return (height, width), np.ndarray(shape, np.uint8, content)

    def _decode(self, file: int, row: int) -> Record:
        with self.table.naming_faults(row):
            image = self.table.images.open(row, at_least=2 * self.preprocessing.longer_side)
            size = image.height, image.width
            if self.side and max(size) > self.side:
                image = image.resize(self._kept_shape(*size)[1::-1], Image.Resampling.BOX)
            pixels = self.preprocessing.pixels(image, resize=not self.side)
        with suppress(OSError):
            header = HEADER.pack(*size, _checksum(row, *size, pixels.data))
            os.pwritev(file, [header, pixels.data], row * self.record_bytes)
        return size, pixels


def _checksum(row: int, height: int, width: int, content: bytes | memoryview) -> int:
    """It finds a record that was never written, or only in part, at the speed of memory."""
    return xxh3_64_intdigest(content, seed=row) ^ (height << 32 | width)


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
