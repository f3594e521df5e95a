"""BatchNorm over the images of all processes.

Unlike `nn.SyncBatchNorm` it never waits for the device, runs on CPUs too, and leaves the model's modules as they are.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode

from lowland.utils.distributed import DistributedContext


class SyncedBatchNorm(TorchFunctionMode):
    """Within this context, each call of `batch_norm` in training mode is synchronized."""

    def __init__(self, distributed: DistributedContext) -> None:
        super().__init__()
        self.distributed = distributed

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is batch_norm and kwargs["training"]:
            return _Normalize.apply(
                *args, kwargs["weight"], kwargs["bias"], kwargs["momentum"], kwargs["eps"], self.distributed
            )
        return func(*args, **(kwargs or {}))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
        distributed: DistributedContext,
    ) -> Tensor:
        exact = features.to(torch.promote_types(features.dtype, torch.float32))
        own = torch.stack(torch.var_mean(exact, [0, *range(2, features.ndim)], correction=0))
        variances, means = distributed.all_gather(own).unbind(1)  # every process has equally many images
        mean, var = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        count = distributed.world_size * features.numel() // len(mean)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(var * count / (count - 1), momentum)
        ctx.save_for_backward(features, torch.ones_like(mean) if weight is None else weight, mean, var)
        ctx.eps, ctx.count, ctx.distributed = eps, count, distributed
        return batch_norm(features, mean, var, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, mean, var = ctx.saved_tensors
        scale = (var + ctx.eps).rsqrt()
        # First as if the statistics were constants, and then what flows through them from every process.
        direct, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            upstream, features, weight, mean, var, mean, scale, False, ctx.eps, [True, True, True]
        )
        sums = ctx.distributed.all_reduce(torch.stack([of_weight, of_bias])) * (weight * scale / ctx.count)
        by_channel = [-1] + [1] * (features.ndim - 2)
        slope = (sums[0] * scale).view(by_channel)
        of_features = direct - sums[1].view(by_channel) - (features - mean.view(by_channel)) * slope
        wanted = ctx.needs_input_grad
        affine = (of_weight if wanted[3] else None, of_bias if wanted[4] else None)
        return of_features.to(features.dtype), None, None, *affine, None, None, None
