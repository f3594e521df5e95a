"""`lowland export`: the model in a form that runs without Lowland."""

import json
import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch

from lowland.common.data.decoding import WHITE
from lowland.common.models.build import CROP_MODES
from lowland.common.models.heads import WithLinearHead
from lowland.common.utils.errors import InputError, needs_extra
from lowland.common.utils.stored import PARTIAL, replacing
from lowland.inference.classifier import Classifier, load

INTERPOLATION = {"squash": "bilinear", "crop": "bicubic", "pad": "bicubic"}


def export(run: Path, form: str, out: Path, trust_code: bool) -> Path:
    model = load(run, trust_code=trust_code)
    if out.exists() and (form == "onnx" or out.is_file() or any(each.suffix != PARTIAL for each in out.iterdir())):
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
    files = {out: _onnx(model)} if form == "onnx" else {out / name: content for name, content in _timm(model).items()}
    new = [path for path in (out, *out.parents) if not path.exists()]
    try:
        with ExitStack() as written:  # no file takes its name before all are whole
            for path, content in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                file = written.enter_context(replacing(path))
                file.write(content)
                file.flush()
    except OSError as error:
        for path in filter(Path.is_dir, new):
            path.rmdir()
        raise InputError(f"Cannot write {out}: {error.strerror}. Make room, or choose another --out.") from error
    return out


def _pixel_range(model: Classifier) -> Sequence[float]:
    """Black and white, in an image of over 8 bits."""
    return model.pixel_range or (0, WHITE)


def _onnx(model: Classifier) -> bytes:
    if not find_spec("onnxscript"):
        raise InputError(needs_extra("Export to ONNX", "onnx"))
    images = model.backbone.preprocessing
    channels, height, width = images.shape
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's notes on its own internals
        program = torch.onnx.export(
            model,
            (torch.zeros(2, channels, height, width),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )
    assert program is not None
    preprocessing = {
        "color": "RGB" if channels == 3 else "gray",
        "orientation": "upright, by the EXIF tag",
        "transparency": "on white",
        "size": [height, width],
        "resize": f"{images.resize}, {INTERPOLATION[images.resize]} with antialiasing",
        "pad_color": images.pad_color,
        "layout": "NCHW",
        "range": [0, 1],
        "normalization": "inside the model",
        "pixel_range": _pixel_range(model),
    }
    program.model.metadata_props.update(classes=json.dumps(model.classes), preprocessing=json.dumps(preprocessing))
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto.SerializeToString()


def _timm(model: Classifier) -> dict[str, bytes]:
    """What `timm.create_model("local-dir:PATH", pretrained=True)` reads."""
    settings, preprocessing = model.backbone.settings, model.backbone.preprocessing
    timm_args = model.backbone.timm_args
    if settings.second:
        raise InputError("This run has two backbones, and timm's format holds one. Use --format onnx.")
    if not timm_args or settings.is_user_code or settings.prompts:
        what = "has prompt tokens, which timm lacks" if settings.prompts else "is not one of timm's models"
        raise InputError(f"'{settings.name}' {what}. Use --format onnx.")
    if isinstance(model.backbone.model, WithLinearHead):
        raise InputError(f"This run gave '{settings.name}' a linear head, which timm's lacks. Use --format onnx.")
    published = cast(dict[str, Any], model.backbone.model.pretrained_cfg)
    config = {
        "architecture": timm_args["architecture"],
        "num_classes": len(model.classes),
        "label_names": model.classes,
        "model_args": timm_args["model_args"],
        "pixel_range": _pixel_range(model),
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
    return {"config.json": json.dumps(config, indent=2).encode(), "model.safetensors": safetensors.torch.save(weights)}
