"""timm's models, with our messages for what can go wrong."""

from difflib import get_close_matches
from typing import Any

import timm
from torch import nn

from lowland.common.utils.errors import InputError, suggest
from lowland.common.utils.hub import from_hub


def timm_model(name: str, pretrained: bool, dropout: float, classes: int, channels: int, size: int) -> nn.Module:
    published = _published_settings(name)
    options: dict[str, Any] = {"num_classes": classes, "in_chans": channels, "drop_rate": dropout}
    if published.fixed_input_size:
        options["img_size"] = size
    if not pretrained:
        return timm.create_model(name, **options)
    if not published.has_weights:
        raise InputError(f"timm has no pretrained weights for '{name}'. Set model.pretrained=false.")
    model = from_hub(
        lambda: timm.create_model(name, pretrained=True, **options),
        what=f"the weights of '{name}'",
        otherwise="set model.pretrained=false",
    )
    # timm keeps the published head when the number of classes happens to match it.
    for layer in model.get_classifier().modules() if classes == published.num_classes else ():  # type: ignore[operator]
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.reset_parameters()
    return model


def _published_settings(name: str) -> Any:
    architecture = name.split(".")[0]
    if not timm.is_model(architecture):
        near = get_close_matches(name, ["cnn-32", "wrn-28-2", *timm.list_models()], n=1)
        raise InputError(
            f"Unknown model '{name}'. {suggest(name, near) + ' ' if near else ''}"
            "A model is wrn-DEPTH-WIDTH, cnn-WIDTH, a timm name, or module:function."
        )
    tagged = timm.list_pretrained(f"{architecture}.*")
    if name != architecture and name not in tagged:
        raise InputError(f"timm has no '{name}'. {suggest(name, tagged or [architecture])}")
    return timm.get_pretrained_cfg(name)
