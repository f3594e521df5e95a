"""An exponential moving average of a model."""

from copy import deepcopy

import torch
from torch import Tensor, nn


class Average:
    """Averages the weights and the BatchNorm statistics."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.source = model
        self.model = deepcopy(model)
        self.decay = decay

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The decay starts low, so that a short run's average is not mostly its random start.
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(_moving(self.model), _moving(self.source), 1 - decay)


def _moving(model: nn.Module) -> list[Tensor]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [*weights, *(buffer for buffer in model.buffers() if buffer.is_floating_point())]
