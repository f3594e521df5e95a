"""The simple moving average (Arpit et al., arXiv 2110.10832), as ERM++ uses it."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from lowland.common.context import Counts, Scheduled
from lowland.common.engine.average import Average
from lowland.common.engine.network import Network
from lowland.common.engine.passes import Pass
from lowland.common.methods.kinds import Averaging
from lowland.common.part import LatePart


class Sma(Averaging, LatePart):
    """Averages the weights of all steps after the first few. Validation picks where the average ends."""

    static = True
    published_step = 100
    share_of_run = 0.5
    last_step_wins = False

    from_step: Literal["auto"] | NonNegativeInt = "auto"
    """The step at which the average starts. `auto` is 100, or half of the run if that is sooner."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"share": 1 / max(1, step + 1 - self.first_step)}, None

    def start(self, model: nn.Module) -> Average:
        return UniformAverage(model)


class UniformAverage(Average):
    """A mean of weights that measures its own BatchNorm statistics, since averaged ones would not fit it."""

    _network: Network | None = None

    def averaged(self, model: nn.Module) -> list[Tensor]:
        return [weight for weight in model.parameters() if weight.requires_grad]

    def update(self, scalars: Mapping[str, Tensor]) -> None:
        self.move(scalars["share"])

    @torch.no_grad()
    def see(self, views: Sequence[Tensor], network: Network, seed: int) -> None:
        if network.keeps_statistics:
            self._network = self._network or Network(self.model, network.precision, parallel=network.parallel)
            Pass(self._network, views, seed).run(None)
            self._network.average_statistics()
