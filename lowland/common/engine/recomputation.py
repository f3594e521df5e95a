"""Puts other weights and buffers into a model for one pass, and again whenever a segment of that pass is recomputed.

Gradient checkpointing runs segments of a model again in the backward pass, when it has its own tensors back. So a
segment would see the wrong weights, and move the real running statistics. torch has no public hook around that second
run. So, while a pass runs, this module stands in for two names in `torch.utils.checkpoint`. A model without
checkpointing never calls either.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from threading import Lock
from typing import Any

import torch.utils.checkpoint as checkpointing
from torch import Tensor, nn
from torch._guards import TracingContext
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils.stateless import _reparametrize_module

SegmentHook = Callable[[Any], AbstractContextManager[object]]
"""From torch's record of a segment, the context that the segment first runs in."""

_TORCH_HOOK, _TORCH_REENTRANT = checkpointing._checkpoint_hook, checkpointing.CheckpointFunction
_hook: ContextVar[SegmentHook | None] = ContextVar("segment_hook", default=None)
_open_blocks: list[SegmentHook] = []  # of all threads
_lock = Lock()


def substituted(model: nn.Module, tensors: dict[str, Tensor]) -> AbstractContextManager[None]:
    """Gives the model these weights and buffers in place of its own, within the block."""
    # `functional_call` does not stack, and so leaves the substitutes in a layer that the model holds under two names.
    return _reparametrize_module(model, tensors, tie_weights=True, stack_weights=True)


def recomputing_with(
    model: nn.Module, weights: Callable[[], Mapping[str, Tensor]], mode: AbstractContextManager[object]
) -> AbstractContextManager[None]:
    """Makes each segment that is checkpointed in the block run again with `weights`, and under `mode`.

    It then sees copies of the buffers as it first found them. `weights` is called each time, or every micro-batch
    would hold its perturbed weights until the backward pass.
    """

    def hook(segment: Any) -> AbstractContextManager[object]:
        run_again, buffers = segment.recompute_fn, copies(dict(model.named_buffers()))

        def recompute(*inputs: Any) -> None:
            # torch would count what this saves for a backward pass among the segment's own tensors.
            with saved_tensors_hooks(Tensor.detach, Tensor.detach):
                tensors = {**weights(), **copies(buffers)}
            with substituted(model, tensors), mode, recomputing_with(model, weights, mode):
                run_again(*inputs)

        segment.recompute_fn = recompute
        return _TORCH_HOOK(segment)

    return _intercepting(hook)


def without_checkpointing() -> AbstractContextManager[None]:
    """Makes the segments that are checkpointed in the block keep their activations, as any other layers do."""
    return _intercepting(lambda segment: nullcontext())


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


@contextmanager
def _intercepting(hook: SegmentHook) -> Iterator[None]:
    token = _hook.set(hook)
    with _lock:
        _open_blocks.append(hook)
        vars(checkpointing).update(_checkpoint_hook=_this_threads_hook, CheckpointFunction=_NotReentrant)
    try:
        yield
    finally:
        _hook.reset(token)
        with _lock:
            _open_blocks.remove(hook)
            if not _open_blocks:
                vars(checkpointing).update(_checkpoint_hook=_TORCH_HOOK, CheckpointFunction=_TORCH_REENTRANT)


def _this_threads_hook(segment: Any) -> AbstractContextManager[object]:
    hook = _hook.get()
    # A compiled graph recomputes from its own inputs, which are the right ones.
    return hook(segment) if hook and not TracingContext.try_get() else _TORCH_HOOK(segment)


class _NotReentrant:
    """Runs a reentrant checkpoint as the other kind, which gives the same numbers and allows `autograd.grad`."""

    @staticmethod
    def apply(function: Callable[..., Any], preserve_rng_state: bool, *inputs: Any) -> Any:
        if _hook.get() is None:
            return _TORCH_REENTRANT.apply(function, preserve_rng_state, *inputs)
        return checkpointing.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state)
