"""The features of a table's images. They are kept in the store, so a backbone sees each image once for all runs."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lowland.data.decoding import DECODING, PixelRange
from lowland.data.images import Rows
from lowland.data.preprocessing import Preprocessing
from lowland.data.table import ImageTable
from lowland.models.backbone import Backbone, Pair, agree
from lowland.models.scoring import EvalLoader, Inputs
from lowland.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.utils.hardware import Precision
from lowland.utils.messages import progress
from lowland.utils.store import Store
from lowland.utils.user_code import code_digest

SAMPLE = 0  # the key of the features of one fixed image
ROWS_AT_ONCE = 4096
HEAD = "head"


class FeatureStore:
    """A backbone's features in the store, by the hash of each image's content."""

    def __init__(self, backbone: Backbone, pixel_range: PixelRange, images: Preprocessing) -> None:
        self.backbone = backbone
        made_with = backbone.fingerprint, code_digest(backbone.settings.name), backbone.precision, backbone.device.type
        resize = images.pad_color if images.resize == "pad" else images.resize
        self.store = Store("features", DECODING, *made_with, pixel_range, resize)
        self.paths = (self.store.path,)
        # The same weights may run through other code, as after a library's upgrade. One fixed image shows that.
        sample, stored = backbone.probe(), self.read([SAMPLE]).get(SAMPLE)
        tolerance = 1e-3 if backbone.device.type == "cpu" else 0.01  # a GPU's convolutions round that much
        if stored is None or not agree(stored, sample, tolerance):
            self.store.clear()  # without that image, no entry can be trusted
            self.store.write({SAMPLE: sample.tobytes()})

    def read(self, hashes: Sequence[int]) -> dict[int, np.ndarray]:
        return {key: np.frombuffer(value, np.float32) for key, value in self.store.read(hashes).items()}

    def add(self, hashes: Sequence[int], images: Tensor) -> np.ndarray:
        """Embeds the images, and stores and returns their features."""
        features = self.backbone.features(images).float().cpu().numpy()
        self.store.write({key: own.tobytes() for key, own in zip(hashes, features, strict=True)})
        return features


class PairStore:
    """A pair's features. Each member has its own entries, which serve a run on that backbone alone too."""

    def __init__(self, backbone: Backbone, pixel_range: PixelRange) -> None:
        self.pair = cast(Pair, backbone.model)
        members = (replace(each, precision=backbone.precision) for each in backbone.members)
        self.stores = [FeatureStore(each, pixel_range, backbone.preprocessing) for each in members]
        self.paths = tuple(each.store.path for each in self.stores)

    def read(self, hashes: Sequence[int]) -> dict[int, np.ndarray]:
        found = [store.read(hashes) for store in self.stores]
        keys = [key for key in hashes if all(key in each for each in found)]
        return dict(zip(keys, self._joined(found, keys), strict=True)) if keys else {}

    def add(self, hashes: Sequence[int], images: Tensor) -> np.ndarray:
        found = [store.read(hashes) for store in self.stores]
        for store, own, inputs in zip(self.stores, found, self.pair.inputs(images), strict=True):
            if places := [place for place, key in enumerate(hashes) if key not in own]:
                new = [hashes[place] for place in places]
                own.update(zip(new, store.add(new, inputs[places]), strict=True))
        return self._joined(found, hashes)

    def _joined(self, found: list[dict[int, np.ndarray]], hashes: Sequence[int]) -> np.ndarray:
        return self.pair.joined([torch.from_numpy(np.stack([own[key] for key in hashes])) for own in found]).numpy()


def store_of(backbone: Backbone, pixel_range: PixelRange) -> FeatureStore | PairStore:
    if backbone.members:
        return PairStore(backbone, pixel_range)
    return FeatureStore(backbone, pixel_range, backbone.preprocessing)


@dataclass(frozen=True)
class Features:
    """The features of some rows of a table, which those rows index."""

    rows: Rows
    """In rising order."""
    values: Tensor
    """[N, D]."""
    precision: Precision = "fp32"
    """Of a head that takes them."""

    def __getitem__(self, rows: Rows) -> Tensor:
        return self.values[np.searchsorted(self.rows, rows)]

    def load(self, rows: Rows, device: torch.device, workers: int) -> Iterator[Tensor]:
        """Yields them as images of one pixel, so that a part that expects four axes works."""
        for start in range(0, len(rows), ROWS_AT_ONCE):
            yield self[rows[start : start + ROWS_AT_ONCE]][..., None, None]


def head_model(linear: nn.Module, dropout: float = 0.0) -> nn.Module:
    """Returns a model that takes what `Features.load` yields, and whose head is named HEAD."""
    return nn.Sequential(OrderedDict({"flatten": nn.Flatten(), "dropout": nn.Dropout(dropout), HEAD: linear}))


class HeadOnRows(nn.Module):
    """A head that takes rows of a table, and looks their features up."""

    def __init__(self, backbone: Backbone, features: Features) -> None:
        super().__init__()
        self.head, self.trunk = backbone.linear, backbone.fingerprint
        # They are no buffers, since those are saved, copied for a pass, and averaged over the processes.
        self.features = features.values
        self.rows = torch.from_numpy(features.rows).to(features.values.device)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.features[torch.searchsorted(self.rows, rows)])


def model_and_inputs(backbone: Backbone, table: ImageTable, features: Features | None) -> tuple[nn.Module, Inputs]:
    """Returns what classifies the table's rows: a frozen model's head on `features`, or the whole model on images."""
    if backbone.settings.frozen and features:
        return head_model(backbone.linear), features
    return backbone.model, EvalLoader(table.images, backbone.preprocessing, backbone.precision)


def embed(
    backbone: Backbone, table: ImageTable, rows: Rows, workers: int, distributed: DistributedContext = SINGLE_PROCESS
) -> Features:
    """Returns the features of `rows` on the backbone's device. Each process works out its share of what is new."""
    rows = np.unique(rows)
    hashes, first, places = np.unique(table.hashes[rows], return_index=True, return_inverse=True)
    values, share = torch.zeros(len(hashes), backbone.linear.in_features), distributed.shard(len(hashes))
    own = slice(share.start, share.stop)
    # Through the group that can wait for long, since one process may find in its store what another lacks.
    distributed.run_on_all(lambda: _fill(values[own].numpy(), backbone, table, rows[first[own]], workers))
    return Features(rows, distributed.all_reduce(values)[places].to(backbone.device))


def _fill(values: np.ndarray, backbone: Backbone, table: ImageTable, rows: Rows, workers: int) -> None:
    store, hashes, missing = store_of(backbone, table.pixel_range), table.hashes[rows], []
    for start in range(0, len(rows), ROWS_AT_ONCE):
        keys = hashes[start : start + ROWS_AT_ONCE].tolist()
        stored = store.read(keys)
        for place, key in enumerate(keys, start):
            if key in stored:
                values[place] = stored[key]
            else:
                missing.append(place)

    with progress("embedding", len(missing), "images") as bar:
        for images in EvalLoader(table.images, backbone.preprocessing).load(rows[missing], backbone.device, workers):
            places = missing[bar.done : bar.done + len(images)]
            values[places] = store.add(hashes[places].tolist(), images)
            bar.advance(len(images))
