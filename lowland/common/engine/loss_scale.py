"""Loss scaling for fp16, and the check for values that are not finite at every precision."""

import torch
from torch import Tensor, nn

FP16_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


class LossScale(nn.Module):
    """Scales every backward pass of a step without reading the device, which `torch.amp.GradScaler` cannot."""

    scale: Tensor
    calm_steps: Tensor
    overflowed: Tensor
    diverged: Tensor

    def __init__(self, dynamic: bool) -> None:
        super().__init__()
        self.ceiling = 2.0**24 if dynamic else 1.0
        self.register_buffer("scale", torch.tensor(FP16_SCALE if dynamic else 1.0))
        self.register_buffer("calm_steps", torch.tensor(0))
        self.register_buffer("overflowed", torch.tensor(False))
        self.register_buffer("diverged", torch.tensor(False), persistent=False)

    def unscale(self, gradient: Tensor) -> Tensor:
        """The true gradient. After an fp16 overflow it is zero, so that it spoils no perturbed pass."""
        finite = self._note(gradient)
        return torch.where(finite, gradient / self.scale, 0) if self.ceiling > 1 else gradient

    def mark(self, gradient: Tensor) -> Tensor:
        """Makes a gradient's sum over the processes NaN if this one has overflowed, so that all skip the step."""
        gradient[:1].masked_fill_(self.overflowed, torch.nan)
        return gradient

    def check(self, gradient: Tensor) -> Tensor:
        """Notes an overflow in a gradient that has its true size already, and under fp16 then returns zeros."""
        finite = self._note(gradient)
        return torch.where(finite, gradient, 0) if self.ceiling > 1 else gradient

    def end_step(self, loss: Tensor) -> Tensor:
        """Adapts the scale, and returns whether the step's update must be skipped."""
        bad_loss = ~loss.isfinite()
        skip = self.overflowed | bad_loss
        # An overflow is the scale's fault only while there is a scale left to lower.
        self.diverged |= bad_loss | (self.overflowed & (self.scale <= 1))
        self.calm_steps.add_(1).masked_fill_(skip, 0)
        grown = torch.where(self.calm_steps % GROWTH_INTERVAL == 0, self.scale * 2, self.scale)
        torch.clamp(torch.where(skip, self.scale / 2, grown), 1, self.ceiling, out=self.scale)
        self.overflowed.zero_()
        return skip

    def _note(self, gradient: Tensor) -> Tensor:
        finite = gradient.sum().isfinite()
        self.overflowed |= ~finite
        return finite
