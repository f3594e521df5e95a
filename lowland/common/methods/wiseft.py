"""Weight-space ensembles for fine-tuning (Wortsman et al., arXiv 2109.01903)."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from lowland.common.context import Counts, Scheduled
from lowland.common.engine.average import Average, moving
from lowland.common.methods.kinds import Averaging
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Share, Uniform


class WiseFt(Averaging):
    """Ends part of the way from the first weights, with their fitted head, to the fine-tuned ones."""

    static = True
    uses_labels = True

    alpha: Annotated[Share, Uniform(0, 1)] = 0.5
    """The share of the fine-tuned weights."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if not (settings.model.fit_head or settings.model.is_user_code):
            return "wiseft blends in the first weights, whose head must already work. Set model.fit_head=probe."
        if settings.model.starts_random:
            return "wiseft blends in the first weights, which are random. Use a pretrained model."
        return None

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"alpha": self.alpha}, None

    def start(self, model: nn.Module) -> Average:
        return Interpolation(model)


class Interpolation(Average):
    def __init__(self, source: nn.Module) -> None:
        super().__init__(source)
        self.first = [tensor.detach().clone() for tensor in moving(source)]

    @torch.no_grad()
    def update(self, scalars: Mapping[str, Tensor]) -> None:
        torch._foreach_copy_(moving(self.model), self.first)
        self.move(scalars["alpha"])

    def state_dict(self) -> dict[str, Any]:
        return {"model": super().state_dict(), "first": self.first}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state["model"])
        torch._foreach_copy_(self.first, state["first"])
