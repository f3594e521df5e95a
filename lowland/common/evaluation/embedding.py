"""The features of a table's images."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from lowland.common.data.images import Rows
from lowland.common.data.table import ImageTable
from lowland.common.evaluation.feature_store import store_of
from lowland.common.evaluation.outputs import EvalLoader, Inputs
from lowland.common.models.backbone import Backbone
from lowland.common.utils.console import progress
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.common.utils.hardware import Precision

ROWS_AT_ONCE = 4096
HEAD = "head"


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
