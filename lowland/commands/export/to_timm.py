"""The folder that `timm.create_model("local-dir:PATH", pretrained=True)` reads."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import timm
from torch import Tensor

from lowland.commands.inference.classifier import Classifier
from lowland.data.decoding import WHITE
from lowland.data.preprocessing import INTERPOLATION
from lowland.models.build import CROP_MODES
from lowland.models.layers import WithLinearHead, WithPatches
from lowland.utils.messages import InputError
from lowland.utils.randomness import seeded


class Timm:
    def __init__(self, model: Classifier) -> None:
        self.model, (self.config, self.weights) = model, _config_and_weights(model)

    def files(self, thresholds: dict[str, Any]) -> dict[str, bytes]:
        return {
            "config.json": json.dumps(self.config | thresholds, indent=2).encode(),
            "model.safetensors": self.weights,
        }

    def runner(self, folder: Path) -> Callable[[Tensor], Tensor]:
        """Returns a function that runs the exported folder on images from 0 to 1."""
        with seeded(0):
            exported = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        return lambda images: exported(self.model.normalized(images))


def _config_and_weights(model: Classifier) -> tuple[dict[str, Any], bytes]:
    settings, preprocessing = model.backbone.settings, model.backbone.preprocessing
    timm_args = model.backbone.timm_args
    if settings.second:
        raise InputError(f"{model.run.path} has two backbones, and timm's format holds one. Use --format onnx.")
    if not timm_args or settings.is_user_code or settings.prompts:
        what = "has prompt tokens, which timm lacks" if settings.prompts else "is not one of timm's models"
        raise InputError(f"'{settings.name}' {what}. Use --format onnx.")
    if isinstance(model.backbone.model, WithPatches):
        raise InputError("timm's head cannot read patches. Use --format onnx, or train with model.patches=false.")
    if isinstance(model.backbone.model, WithLinearHead):
        raise InputError(f"{model.run.path} gave '{settings.name}' a linear head, which timm lacks. Use --format onnx.")
    published = cast(dict[str, Any], model.backbone.model.pretrained_cfg)
    config = {
        "architecture": timm_args["architecture"],
        "num_classes": len(model.classes),
        "label_names": model.classes,
        "model_args": timm_args["model_args"],
        "pixel_range": model.pixel_range or (0, WHITE),
        "pretrained_cfg": {
            "input_size": preprocessing.shape,
            "interpolation": INTERPOLATION[preprocessing.resize],
            "crop_pct": 1.0,
            "crop_mode": next(mode for mode, resize in CROP_MODES.items() if resize == preprocessing.resize),
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "classifier": published["classifier"],
            # timm would take a gray model's first layer for an RGB one, and try to convert it.
            "first_conv": published["first_conv"] if preprocessing.channels == 3 else None,
        },
    }
    weights = {name: tensor.contiguous() for name, tensor in model.backbone.model.state_dict().items()}
    if "projection" in timm_args:  # timm's model has no layer for it, so it becomes part of the head
        weights["head.weight"] = weights["head.weight"] @ weights.pop("fc_norm.weight")
    return config, safetensors.torch.save(weights)
