"""The views of a frozen model, whose step sees a head alone, and features in place of images."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.samplers import InfiniteSampler
from lowland.common.data.views.loader import Samplers, StepViews, ViewLoader
from lowland.common.data.views.operations import to_device
from lowland.common.evaluation.embedding import Features
from lowland.common.evaluation.outputs import EvalLoader


@dataclass
class FeatureViewLoader(ViewLoader):
    features: Features

    def views(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        """Yields the images as the backbone saw them, for pictures."""
        for step in steps:
            yield [self._images(sampler, step, strong) for sampler, strong in samplers]

    def inputs(self, samplers: Samplers, steps: range, device: torch.device, workers: int) -> Iterator[StepViews]:
        for step in steps:
            yield [self._features(sampler, step, strong, device) for sampler, strong in samplers]

    def _images(self, sampler: InfiniteSampler, step: int, strong: bool) -> list[Tensor]:
        pixels = EvalLoader(self.table.images, self.preprocessing).pixels(self.rows(sampler, step))
        return [pixels, pixels] if strong else [pixels]

    def _features(self, sampler: InfiniteSampler, step: int, strong: bool, device: torch.device) -> list[Tensor]:
        places = to_device(np.searchsorted(self.features.rows, self.rows(sampler, step)), device)
        weak = self.features.values[places][..., None, None]
        if not strong:
            return [weak]
        doubled_or_dropped = 2 * (self.draws(sampler, step, weak.shape[1]) < 0.5).astype(np.float32)
        return [weak, weak * to_device(doubled_or_dropped, device).view_as(weak)]
