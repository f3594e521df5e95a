"""The images of the folder to label, and the features of those that are embedded so far."""

import os
from collections.abc import Container, Iterator
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lowland.commands.inference.files import classified
from lowland.data.decoding import decode
from lowland.data.images import Rows
from lowland.run.experiment import Recipe
from lowland.run.stages.backbone import embedder


class Chunk(NamedTuple):
    """Some embedded images."""

    paths: list[str]
    hashes: Rows
    features: Tensor


class Heap:
    def __init__(self, paths: list[str], recipe: Recipe) -> None:
        self.recipe = recipe
        root, seed = os.path.commonpath(paths), recipe.settings.seed % 2**64
        self.paths = sorted(paths, key=lambda path: xxh3_64_intdigest(path.removeprefix(root).encode(), seed))
        """In a random order, which stays the same if images are added or the folder moves."""
        self.numbers = {path: number for number, path in enumerate(self.paths)}
        self.unreadable = dict[str, str]()
        """By path, why an image cannot be read."""
        self.embedded = 0
        self._chunks = list[Chunk]()
        self.backbone = embedder(recipe, channels=3)
        self.backbone.typical_length  # noqa: B018 (it runs the model, which later only one thread may do)

    @property
    def is_embedded(self) -> bool:
        return self.embedded + len(self.unreadable) >= len(self.paths)

    def embed(self, first: Container[str]) -> Iterator[None]:
        """Embeds the images, starting with those in `first`, and yields after each chunk.

        The features also go into the store, where training finds them.
        """
        paths = sorted(self.paths, key=lambda path: path not in first)
        for chunk in classified(self.backbone, self.recipe.settings.data.pixel_range, paths):
            if chunk.paths:
                self._chunks.append(Chunk(chunk.paths, np.array(chunk.hashes), chunk.features))
            self.unreadable = self.unreadable | chunk.faults
            self.embedded += len(chunk.paths)
            yield

    def so_far(self) -> Chunk:
        """Returns all embedded images as one chunk. At least one image must be embedded."""
        paths, hashes, features = zip(*self._chunks, strict=True)
        return Chunk([path for some in paths for path in some], np.concatenate(hashes), torch.cat(features))

    def picture(self, number: int, side: int) -> bytes:
        """Returns an upright JPEG that fits a square of this `side`, since a browser cannot show every format."""
        content, jpeg = Path(self.paths[number]).read_bytes(), BytesIO()
        image = decode(content, self.recipe.settings.data.pixel_range, at_least=side // 2).convert("RGB")
        image.thumbnail((side, side))
        image.save(jpeg, "JPEG", quality=90)
        return jpeg.getvalue()
