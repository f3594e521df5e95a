"""How far below the head each weight lies, for layer-wise decay of the learning rate."""

from itertools import accumulate

from torch import nn

from lowland.common.models.heads import WithLinearHead


def depths(model: nn.Module) -> dict[str, int]:
    """The head is at 0. A step down is one of timm's blocks or, in any other model, a kernel with its vectors."""
    if isinstance(model, WithLinearHead):
        own = {f"trunk.{name}": depth for name, depth in depths(model.trunk).items()}
        below = 1 - min(own.values())
        return {name: own[name] + below if name in own else 0 for name, _ in model.named_parameters()}
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        levels = group_parameters(model, model.group_matcher(coarse=False), reverse=True)  # type: ignore[operator]
    else:
        names, weights = zip(*model.named_parameters(), strict=True)
        starts = (w.ndim > 1 and not name.endswith((".0.a", ".0.b")) for name, w in zip(names, weights, strict=True))
        levels = dict(zip(names, accumulate(map(int, starts)), strict=True))
    top = max(levels.values())
    return {name: top - level for name, level in levels.items()}
