"""Heat maps, which show where in an image a model finds the evidence for a class.

A place's heat is the gradient of the class's log-odds times the features there, less their mean over the image
(Draelos and Carin, arXiv 2011.08891). It is read at the last layers that still know of places.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

from lowland.data.preprocessing import to_image
from lowland.models.backbone import Backbone
from lowland.models.layers import WithPatches, evaluating

OPACITY = 0.7  # of the hottest place


def heat_of(backbone: Backbone, images: Tensor, classes: Tensor) -> Tensor:
    """Returns the heat [N, H, W] of each image for its class, for images as `preprocessing.inputs` gives them."""
    images, trunks = images.detach().requires_grad_(), [each.model for each in backbone.members or [backbone]]
    maps = [_Maps(trunk, images) for trunk in trunks]
    with ExitStack() as hooks, evaluating([backbone.model]), torch.enable_grad():
        for each in maps:
            each.watch(hooks)
        logits = backbone.model(images)
        is_own = torch.arange(logits.shape[1], device=logits.device) == classes[:, None]
        odds = logits[is_own].sum() - logits.masked_fill(is_own, -torch.inf).logsumexp(1).sum()
        heats = [heat for each in maps for heat in each.heats(odds)]
    # A mark on the border of two places is spread over both, so neighbors are averaged.
    smooth = (avg_pool2d(heat[:, None], 2, stride=1, padding=1) for heat in heats)
    sized = [interpolate(heat, images.shape[2:], mode="bilinear", align_corners=True) for heat in smooth]
    return torch.stack(sized).sum(0)[:, 0].detach()


class _Maps:
    """The outputs of a trunk's last layers that have places: a ViT's tokens, or else the last convolution's grid."""

    def __init__(self, trunk: nn.Module, images: Tensor) -> None:
        self.trunk = trunk
        self.vit: Any = next((each for each in trunk.modules() if isinstance(each, VisionTransformer)), None)
        self.outputs = {} if self.vit else {"grid": images}

    def watch(self, hooks: ExitStack) -> None:
        if not self.vit:
            for layer in self.trunk.modules():
                hooks.enter_context(layer.register_forward_hook(self._keep_grid))
            return
        # After the last block, only a class token counts, if the model pools by one.
        layers = {"tokens": self.vit.blocks[-1].norm1 if self.vit.global_pool == "token" else self.vit.norm}
        if isinstance(self.trunk, WithPatches):
            layers["patches"] = self.trunk.patch_norm
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(self._keep_tokens, name)))

    def heats(self, odds: Tensor) -> list[Tensor]:
        outputs, heats = list(self.outputs.values()), []
        for output, gradient in zip(outputs, torch.autograd.grad(odds, outputs, retain_graph=True), strict=True):
            values, gradients = self._as_grid(output), self._as_grid(gradient)
            heats.append((gradients * (values - values.mean((2, 3), keepdim=True))).sum(1))
        return heats

    def _keep_tokens(self, name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        self.outputs[name] = output

    def _keep_grid(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and output.requires_grad:
            is_new_grid = isinstance(layer, nn.Conv2d) and output.shape[2:].numel() > 1
            if is_new_grid or output.shape[2:] == self.outputs["grid"].shape[2:]:
                self.outputs["grid"] = output

    def _as_grid(self, values: Tensor) -> Tensor:
        if not self.vit:
            return values
        height, width = self.vit.patch_embed.grid_size
        return values[:, -height * width :].mT.unflatten(2, (height, width))


def heatmap(backbone: Backbone, image: Image.Image, label: int, side: int) -> Image.Image:
    """Returns what the model sees of the image, within a square of this `side`, with the heat of a class on it."""
    preprocessing, device = backbone.preprocessing, backbone.device
    pixels = preprocessing.pixels(image)
    inputs = preprocessing.inputs(torch.tensor(pixels)[None], device)
    positive = heat_of(backbone, inputs, torch.tensor([label], device=device))[0].clamp(min=0).cpu()
    heat = (positive / positive.max().clamp(min=1e-12)).numpy()
    seen = (image if preprocessing.resize == "squash" else to_image(pixels)).convert("RGB")
    size = [max(1, round(side * each / max(seen.size))) for each in seen.size]
    colors = colormaps["autumn"](heat, alpha=OPACITY * heat, bytes=True)
    layers = seen.resize(size).convert("RGBA"), Image.fromarray(np.asarray(colors)).resize(size)
    return Image.alpha_composite(*layers).convert("RGB")
