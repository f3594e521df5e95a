"""`torch.compile`: whether a run repays it, and what happens when it fails."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from operator import getitem
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import CheckpointPolicy

from lowland.common.engine.recomputation import substituted
from lowland.models.layers import dry_run
from lowland.utils.messages import warn

# Compiling takes time for each layer, and then saves time for each value that a layer writes.
VALUES_A_LAYER_TO_REPAY = {"cpu": 1e9, "cuda": 5e10}
ACTIVATION_BUDGET = 0.7  # enough to keep what convolutions put out, but not what normalization makes of it


def worth_compiling(model: nn.Module, image_shape: tuple[int, int, int], images: int, device: torch.device) -> bool:
    """Whether a run over this many images gains more than compiling costs. It never depends on a clock."""
    outputs = dry_run(model, image_shape)[1].values()
    values = sum(output.numel() / 2 for output in outputs if isinstance(output, Tensor))
    return images * values > len(outputs) * VALUES_A_LAYER_TO_REPAY[device.type]


class Compiled:
    """A model, compiled for as long as that works."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.failed = False
        self._graphs: dict[Hashable, Callable[[nn.Module, Tensor], Tensor]] = defaultdict(_fresh_graphs)

    def run(self, tensors: dict[str, Tensor], images: Tensor, recompute: bool, hooked: Hashable) -> Tensor:
        """Runs the model with all weights passed as plain tensors, so one graph serves clean and perturbed passes.

        `hooked` names the layers that have hooks now, since a graph does not notice one that is added after it.
        """
        weights = {name: w.view_as(w) for name, w in self.model.named_parameters() if name not in tensors}
        with substituted(self.model, weights | tensors):
            return self._forward(images, recompute, hooked)

    def _forward(self, images: Tensor, recompute: bool, hooked: Hashable) -> Tensor:
        if not self.failed:
            try:
                with (
                    torch._dynamo.config.patch(recompile_limit=32),
                    torch._functorch.config.patch(
                        force_non_lazy_backward_lowering=True,  # so that it fails here, and not in the backward pass
                        activation_memory_budget=ACTIVATION_BUDGET if recompute else 1.0,
                    ),
                ):
                    return self._graphs[recompute, hooked](self.model, images)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.failed = True
                warn(f"Compiling failed, so the run goes on without it. ({str(error).strip().splitlines()[0]:.200})")
        return self.model(images)


def _logits(model: nn.Module, images: Tensor) -> Tensor:
    return model(images)


def _fresh_graphs() -> Callable[[nn.Module, Tensor], Tensor]:
    # A copy of the function, because torch keeps graphs by their code, and only so many for each.
    function = FunctionType(_logits.__code__.replace(), globals())
    # With torch's own random kernels, a pass has the same dropout masks in every graph.
    options: dict[str, Any] = {"fallback_random": True, "joint_custom_pre_pass": _KeepRandomDraws()}
    return torch.compile(function, dynamic=False, options=options)


class _KeepRandomDraws(CustomGraphPass):
    """Saves every dropout mask for the backward pass. Inductor may draw one again in another memory layout."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                for output in (node, *(user for user in node.users if user.target is getitem)):
                    output.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def uuid(self) -> str:
        return "keep random draws"  # torch caches no graph of a pass without a name
