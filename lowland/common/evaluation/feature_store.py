"""Keeps features in the store, so that a backbone sees each image once for all runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.decoding import PixelRange
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.models.backbone import Backbone, agree
from lowland.common.models.pair import Pair
from lowland.common.utils.store import Store
from lowland.common.utils.user_code import code_digest

SAMPLE = 0  # the key of the features of one fixed image


class FeatureStore:
    """A backbone's features in the store, by the hash of each image's content."""

    def __init__(self, backbone: Backbone, pixel_range: PixelRange, images: Preprocessing) -> None:
        self.backbone = backbone
        made_with = backbone.fingerprint, code_digest(backbone.settings.name), backbone.precision, backbone.device.type
        resize = images.pad_color if images.resize == "pad" else images.resize
        self.store = Store("features", *made_with, pixel_range, resize)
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
