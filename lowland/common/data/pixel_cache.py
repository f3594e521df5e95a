"""Decoded images in the store, so that each is decoded once for all steps, processes and runs."""

import math
import struct
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import PIL
import torch
from PIL import Image
from torch import Tensor

from lowland.common.data.decoding import DECODING
from lowland.common.data.images import Rows
from lowland.common.data.preprocessing import Preprocessing, sides, to_image
from lowland.common.data.table import ImageTable
from lowland.common.utils.store import Store

HEADER = struct.Struct("<II")  # the image's own height and width


class Decoded(NamedTuple):
    pixels: Tensor
    """[N, H, W, C] bytes."""
    sizes: Tensor
    """[N, 2], each image's height and width before it was resized."""


class PixelCache:
    def __init__(self, table: ImageTable, preprocessing: Preprocessing, side: int | None = None) -> None:
        """Images get the model's size. Given a `side`, they only shrink, to fit the top left corner of that square."""
        self.table = table
        self.preprocessing = preprocessing
        self.side = side
        self.shape = *sides(side or preprocessing.size), preprocessing.channels
        made_with = DECODING, PIL.__version__, table.pixel_range, preprocessing, preprocessing.resize, side
        self.store = Store("pixels", *made_with, new_bytes=len(table.hashes) * math.prod(self.shape))

    def read(self, rows: Rows) -> Decoded:
        """Returns the images of `rows`, and decodes those that the store lacks."""
        keys = self.table.hashes[rows].tolist()
        entries = self.store.read(keys)
        new = {key: self._decode(row) for key, row in zip(keys, rows.tolist(), strict=True) if key not in entries}
        self.store.write(new)
        entries |= new

        sizes = np.array([HEADER.unpack_from(entries[key]) for key in keys], np.int64).reshape(-1, 2)
        # No larger than the batch needs, since these bytes are copied three more times on their way to a GPU.
        size = min(self.side, int(sizes.max(initial=1))) if self.side else self.preprocessing.size
        pixels = np.zeros((len(rows), *sides(size), self.preprocessing.channels), np.uint8)
        for into, key, own_size in zip(pixels, keys, sizes.tolist(), strict=True):
            shape = self._kept_shape(*own_size)
            into[: shape[0], : shape[1]] = np.ndarray(shape, np.uint8, entries[key], HEADER.size)
        return Decoded(torch.from_numpy(pixels), torch.from_numpy(sizes))

    def _kept_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (min(height, self.side), min(width, self.side), self.shape[2]) if self.side else self.shape

    def _decode(self, row: int) -> bytes:
        with self.table.naming_faults(row):
            image = self.table.images.open(row, at_least=2 * self.preprocessing.longer_side)
            if self.side and self.preprocessing.resize == "pad":
                image = self._padded(image, self.side)
            size = image.height, image.width
            if self.side and max(size) > self.side:
                height, width, _ = self._kept_shape(*size)
                image = image.resize((width, height), Image.Resampling.BOX)
            return HEADER.pack(*size) + self.preprocessing.pixels(image, resize=not self.side).tobytes()

    def _padded(self, image: Image.Image, side: int) -> Image.Image:
        """Gives the image the borders that it has when it is scored, so that its crops show them too."""
        height, width = (own * side // self.preprocessing.longer_side for own in sides(self.preprocessing.size))
        return to_image(replace(self.preprocessing, size=(height, width)).pixels(image))
