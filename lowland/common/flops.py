"""Counts the arithmetic of training, at 2 for each multiply-add of a matrix product or a convolution."""

from collections import Counter
from collections.abc import Hashable
from math import prod
from typing import Any

import torch
from torch import Size
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count, sdpa_backward_flop_count, sdpa_flop_count

from lowland.common.data.batches import Batch
from lowland.common.part import is_static
from lowland.common.step import Schedule, Step

aten = torch.ops.aten
COUNTED_RUNS = 2  # of each phase, since the first may also set things up. A CUDA graph's capture comes after them.
RECOUNT_EVERY = 101  # a prime, so that it keeps time with no part's own period


class CountedStep(Step):
    """A step that counts the first runs of each phase as it takes them. The last count stands for the later ones."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.flops: int | None = None
        """The total over all steps and processes. Nothing is counted until it is set."""
        self._phase: Hashable = None
        self._by_phase: dict[Hashable, int] = {}
        self._runs = Counter[Hashable]()
        # Code that is not static may change its work within a phase.
        may_vary = self.settings.model.is_user_code or not all(map(is_static, self.method.parts.values()))
        self._recounts = may_vary and not self.settings.cuda_graph

    def schedule(self, *arguments: Any) -> Schedule:
        schedule = super().schedule(*arguments)
        self._phase = schedule.phase
        return schedule

    def run(self, batch: Batch, schedule: Schedule) -> None:
        self._runs[self._phase] += 1
        due = self._runs[self._phase] <= COUNTED_RUNS or (self._recounts and schedule.step % RECOUNT_EVERY == 0)
        if due and self.flops is not None:
            with Counting() as counting:
                super().run(batch, schedule)
            self._by_phase[self._phase] = counting.flops
        else:
            super().run(batch, schedule)

    def add_flops(self) -> None:
        """Adds the last step to the total, whether it ran or was replayed. Each process has an equal share of it."""
        if self.flops is not None:
            self.flops += self._by_phase[self._phase] * self.network.parallel.distributed.world_size


class Counting(TorchDispatchMode):
    """Applies the formulas of torch's FlopCounterMode, and runs each operation just as it would run uncounted.

    Entering that mode itself would change training's bits: it decomposes operations, and turns compiled code off.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self._formulas = FlopCounterMode(custom_mapping=CORRECTIONS).flop_registry

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays on. It still calls torch's kernels for products, convolutions and attention."""
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operation(*arguments, **(keywords or {}))
        if formula := self._formulas.get(getattr(operation, "overloadpacket", None)):
            self.flops += formula(*arguments, **(keywords or {}), out_val=result)
        return result


def _convolution_backward(gradient: Size, images: Size, kernel: Size, *rest: Any, **_: Any) -> int:
    """Each of the two gradients costs one forward pass. torch's formula forgets the groups in the kernel's."""
    transposed, wanted = rest[4], rest[7]
    return conv_flop_count(list(images), list(kernel), list(gradient), transposed) * sum(wanted[:2])


def _self_attention(tokens: Size, *_: Any, **__: Any) -> int:
    """Counts four projections, the scores, and the sum that those weigh."""
    length, width = tokens[-2:]
    return 2 * prod(tokens) * (4 * width + 2 * length)


def _encoder_layer(tokens: Size, *rest: Any, **_: Any) -> int:
    hidden = rest[13][0]
    return _self_attention(tokens) + 2 * prod(tokens) * 2 * hidden


CORRECTIONS = {
    aten.convolution_backward: _convolution_backward,
    # torch counts nothing for the rest.
    aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4])
    ),
    aten._native_multi_head_attention: _self_attention,
    aten._transformer_encoder_layer_fwd: _encoder_layer,
    aten.mv: lambda matrix, *_, **__: 2 * prod(matrix),
    aten.addmm_: lambda _, left, right, **__: 2 * prod(left) * right[-1],
    aten.baddbmm_: lambda _, left, right, **__: 2 * prod(left) * right[-1],
}
"""Formulas of an operation's arguments, with a shape in place of each tensor."""
