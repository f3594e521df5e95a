"""`model.frozen`: the step and the evaluations see a head alone, and features in place of images."""

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from lowland.common.data.images import Rows
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.samplers import InfiniteSampler
from lowland.common.data.table import ImageTable
from lowland.common.data.views.loader import Samplers, ViewLoader
from lowland.common.data.views.operations import to_device
from lowland.common.evaluation.embedding import Embedding
from lowland.common.evaluation.outputs import EvalLoader
from lowland.common.utils.distributed import DistributedContext

HEAD = "head"
ROWS_AT_ONCE = 4096


class FrozenTrunk:
    """A model less its head, and a table of what it makes of each row. The rows are zero until they are embedded."""

    def __init__(self, model: nn.Module, head: str, table: ImageTable, preprocessing: Preprocessing) -> None:
        self.head = head
        self.table = table
        self.preprocessing = preprocessing
        self.embedding = Embedding(model, head, preprocessing)
        # As images of one pixel, so that a part that expects four axes works.
        self.shape = len(self.embedding.sample), 1, 1
        self.features = torch.zeros(len(table.labels), *self.shape, device=self.embedding.device)

    def embed(self, rows: Rows, workers: int, distributed: DistributedContext) -> None:
        features = self.embedding.of(self.table, rows, workers, distributed)
        self.features[rows] = features.to(self.features.device).view(-1, *self.shape)

    def load(self, rows: Rows, device: torch.device, workers: int) -> Iterator[Tensor]:
        return (self.features[rows[start : start + ROWS_AT_ONCE]] for start in range(0, len(rows), ROWS_AT_ONCE))

    def new_head(self, dropout: float) -> nn.Module:
        linear = nn.Linear(self.shape[0], len(self.table.classes))
        return nn.Sequential(OrderedDict({"flatten": nn.Flatten(), "dropout": nn.Dropout(dropout), HEAD: linear}))

    def with_head(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The state of the whole model, from that of a head."""
        own = {self.head + name.removeprefix(HEAD): weight for name, weight in weights.items()}
        return self.embedding.trunk.state_dict() | own


class FeatureViewLoader(ViewLoader):
    def __init__(self, trunk: FrozenTrunk, distributed: DistributedContext) -> None:
        super().__init__(trunk.table, trunk.preprocessing, distributed)
        self.trunk = trunk

    def views(
        self, samplers: Samplers, steps: range, device: torch.device, workers: int
    ) -> Iterator[list[list[Tensor]]]:
        """The images as the trunk sees them, for pictures."""
        pixels = EvalLoader(self.table.images, self.preprocessing).pixels
        return ([[pixels(self.rows(each, step))] * (1 + strong) for each, strong in samplers] for step in steps)

    def inputs(
        self, samplers: Samplers, steps: range, device: torch.device, workers: int
    ) -> Iterator[list[list[Tensor]]]:
        return ([self._features(each, step, strong, device) for each, strong in samplers] for step in steps)

    def _features(self, sampler: InfiniteSampler, step: int, strong: bool, device: torch.device) -> list[Tensor]:
        weak = self.trunk.features[to_device(self.rows(sampler, step), device)]
        if not strong:
            return [weak]
        doubled_or_dropped = 2 * (self.draws(sampler, step, weak.shape[1]) < 0.5).astype(np.float32)
        return [weak, weak * to_device(doubled_or_dropped, device).view_as(weak)]
