"""Classifies image files a chunk at a time. A frozen model takes the features of those it knows from the store."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.images import Pixels
from lowland.common.data.prefetch import in_threads
from lowland.common.data.scan import content_hash
from lowland.common.evaluation.embedding import FeatureStore
from lowland.common.evaluation.outputs import chunk_size
from lowland.common.utils.errors import InputError
from lowland.inference.classifier import Classifier


class Classified(NamedTuple):
    paths: list[str]
    logits: Tensor
    faults: dict[str, str]
    """Why each of the chunk's other files could not be read."""


class _Opened(NamedTuple):
    readable: list[str]
    hashes: dict[str, int]
    """By path."""
    features: dict[int, np.ndarray]
    """By hash, those that the store has."""
    pixels: dict[int, Pixels]
    """By hash, the other images."""
    faults: dict[str, str]


def classified(model: Classifier, paths: list[str]) -> Iterator[Classified]:
    backbone, size = model.backbone, chunk_size(model.backbone.preprocessing)
    store = FeatureStore(backbone, model.pixel_range) if backbone.settings.frozen else None
    chunks = (paths[start : start + size] for start in range(0, len(paths), size))
    for readable, hashes, outputs, pixels, faults in in_threads(partial(_open, model, store), chunks):
        if pixels:
            images = backbone.preprocessing.inputs(torch.from_numpy(np.stack(list(pixels.values()))), backbone.device)
            new = store.add(list(pixels), images) if store else backbone.logits(images).cpu().numpy()
            outputs |= dict(zip(pixels, new, strict=True))
        logits = torch.empty(0, len(model.classes))
        if readable:
            rows = torch.from_numpy(np.stack([outputs[hashes[path]] for path in readable]))
            logits = backbone.linear(rows.to(backbone.device)).detach() if store else rows
        yield Classified(readable, logits, faults)


def _open(model: Classifier, store: FeatureStore | None, paths: list[str]) -> _Opened:
    hashes, pixels, faults = {}, {}, {}
    for path in paths:
        try:
            hashes[path] = content_hash(Path(path).read_bytes())
        except OSError as error:
            faults[path] = f"Cannot read {path} ({error.strerror})."
    features = store.read(list(hashes.values())) if store else {}
    for path in [path for path, each in hashes.items() if each not in features]:
        try:
            pixels[hashes[path]] = model.pixels(path)
        except InputError as error:
            faults[path] = str(error)
    return _Opened([path for path in paths if path not in faults], hashes, features, pixels, faults)
