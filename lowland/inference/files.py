"""Classifies image files a chunk at a time. A frozen model takes the features of those it knows from the store."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.decoding import decode, fault_of, may_be_deep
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


class _File(NamedTuple):
    """It has stored features, or else pixels, or else a fault."""

    path: str
    hash: int = 0
    features: np.ndarray | None = None
    pixels: Pixels | None = None
    fault: str = ""


def classified(model: Classifier, paths: list[str]) -> Iterator[Classified]:
    backbone, size = model.backbone, chunk_size(model.backbone.preprocessing)
    store = FeatureStore(backbone, model.pixel_range) if backbone.settings.frozen else None
    files = in_threads(partial(_open, model, store), paths, ahead=size)
    while chunk := list(islice(files, size)):
        outputs = {file.hash: file.features for file in chunk if file.features is not None}
        if new := {file.hash: file.pixels for file in chunk if file.pixels is not None}:
            images = backbone.preprocessing.inputs(torch.from_numpy(np.stack(list(new.values()))), backbone.device)
            found = store.add(list(new), images) if store else backbone.logits(images).cpu().numpy()
            outputs |= dict(zip(new, found, strict=True))
        readable, logits = [file for file in chunk if not file.fault], torch.empty(0, len(model.classes))
        if readable:
            rows = torch.from_numpy(np.stack([outputs[file.hash] for file in readable]))
            logits = backbone.linear(rows.to(backbone.device)).detach() if store else rows
        faults = {file.path: file.fault for file in chunk if file.fault}
        yield Classified([file.path for file in readable], logits, faults)


def _open(model: Classifier, store: FeatureStore | None, path: str) -> _File:
    try:
        key = content_hash(content := Path(path).read_bytes())
        features = store.read([key]).get(key) if store else None
        if features is None or may_be_deep(content):  # whose contrast is checked, whatever the store has
            pixels = model.pixels(decode(content, model.pixel_range), path)
    except InputError as error:
        return _File(path, fault=str(error))
    except Exception as error:  # a decoder may raise anything at a damaged file
        return _File(path, fault=f"Cannot read {Path(path)} ({fault_of(error)}).")
    return _File(path, key, pixels=pixels) if features is None else _File(path, key, features)
