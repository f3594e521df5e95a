"""Classifies image files a chunk at a time. A frozen model reuses the features that are in the store."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lowland.data.decoding import DEPTH, PixelRange, decode, fault_of, may_be_deep, require_contrast
from lowland.data.images import Pixels, content_hash
from lowland.data.loading import in_threads
from lowland.data.preprocessing import Preprocessing
from lowland.models.backbone import Backbone
from lowland.models.embedding import FeatureStore, PairStore, store_of
from lowland.models.scoring import chunk_size
from lowland.utils.messages import InputError


class Classified(NamedTuple):
    paths: list[str]
    hashes: list[int]
    logits: Tensor
    features: Tensor
    """Of width 0 for a model that has no linear head."""
    faults: dict[str, str]
    """Why each of the chunk's other files could not be read."""


class _File(NamedTuple):
    """An opened file, with one of three: its stored features, its pixels, or a fault."""

    path: str
    hash: int = 0
    features: np.ndarray | None = None
    pixels: Pixels | None = None
    fault: str = ""


def classified(backbone: Backbone, pixel_range: PixelRange, paths: list[str]) -> Iterator[Classified]:
    size = chunk_size(backbone.preprocessing)
    store = store_of(backbone, pixel_range) if backbone.settings.frozen else None
    files = in_threads(partial(_open, backbone.preprocessing, pixel_range, store), paths, ahead=size)
    while chunk := list(islice(files, size)):
        readable = [file for file in chunk if not file.fault]
        features = logits = torch.empty(0, 1)
        if readable and store:
            features = _features(backbone, store, readable)
            logits = backbone.linear(features).detach()
        elif readable:
            logits, features = backbone.logits_and_features(_inputs(backbone, readable))
        faults = {file.path: file.fault for file in chunk if file.fault}
        yield Classified([file.path for file in readable], [file.hash for file in readable], logits, features, faults)


def checked_pixels(preprocessing: Preprocessing, image: Image.Image, name: object) -> Pixels:
    """Resizes a decoded image. An image that has lost its contrast is refused, by its `name` if that is a path."""
    if DEPTH in image.info:
        require_contrast([image.info[DEPTH]], str(name) if isinstance(name, str | PathLike) else "an image")
    return preprocessing.pixels(image)


def _features(backbone: Backbone, store: FeatureStore | PairStore, files: list[_File]) -> Tensor:
    found = {file.hash: file.features for file in files if file.features is not None}
    if new := {file.hash: file for file in files if file.features is None}:
        found |= dict(zip(new, store.add(list(new), _inputs(backbone, new.values())), strict=True))
    return torch.from_numpy(np.stack([found[file.hash] for file in files])).to(backbone.device)


def _inputs(backbone: Backbone, files: Iterable[_File]) -> Tensor:
    pixels = np.stack([file.pixels for file in files if file.pixels is not None])
    return backbone.preprocessing.inputs(torch.from_numpy(pixels), backbone.device)


def _open(images: Preprocessing, pixel_range: PixelRange, store: FeatureStore | PairStore | None, path: str) -> _File:
    try:
        key = content_hash(content := Path(path).read_bytes())
        features = store.read([key]).get(key) if store else None
        if features is None or may_be_deep(content):  # a deep image's contrast is checked even if the store has it
            pixels = checked_pixels(images, decode(content, pixel_range), path)
    except InputError as error:
        return _File(path, fault=str(error))
    except Exception as error:  # a decoder may raise anything at a damaged file
        return _File(path, fault=f"Cannot read {Path(path)} ({fault_of(error)}).")
    return _File(path, key, pixels=pixels) if features is None else _File(path, key, features)
