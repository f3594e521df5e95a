"""timm's models, by name or from a repository, with our messages for what can go wrong."""

from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import timm
from timm.models import get_deprecated_models, load_model_config_from_hf
from timm.models._hub import load_model_config_from_path
from torch import nn

from lowland.data.preprocessing import Size
from lowland.models.settings import HUB, LOCAL, ModelSettings
from lowland.utils.files import require_no_lfs_pointer
from lowland.utils.hub import from_hub, offline
from lowland.utils.messages import InputError, suggest

T = TypeVar("T")


class Published(NamedTuple):
    architecture: str
    model_args: dict[str, Any]
    config: dict[str, Any]
    """timm's `pretrained_cfg`."""


def timm_model(settings: ModelSettings, classes: int, channels: int, size: Size, stored: dict[str, Any]) -> nn.Module:
    """Its `timm_args` are what it takes to build it again, and are `stored` for a repository, which may be gone."""
    name = stored.get("architecture", settings.name)
    published = _from_repository(name) if name.startswith((HUB, LOCAL)) else _registered(name)
    if settings.pretrained:
        channels = published.config.get("input_size", [3])[0]
    model_args = published.model_args | stored.get("model_args", {}) | {"in_chans": channels}
    model_args.pop("num_classes", None)
    if published.config.get("fixed_input_size") or "img_size" in model_args:
        model_args["img_size"] = size
    options = model_args | {"num_classes": classes, "drop_rate": settings.dropout}
    options |= {"drop_path_rate": settings.drop_path} if settings.drop_path else {}
    model = _pretrained(name, published, options) if settings.pretrained else _untrained(name, published, options)
    if width := stored.get("projection"):  # CLIP's, in the one place that a ViT has between its pooling and its head
        model.fc_norm = nn.Linear(model.get_classifier().in_features, width, bias=False)  # type: ignore[operator]
        model.head = nn.Linear(width, classes)
    timm_args = stored | {"architecture": published.architecture, "model_args": model_args}
    model.timm_args = timm_args  # type: ignore[assignment]
    return model


def _untrained(name: str, published: Published, options: dict[str, Any]) -> nn.Module:
    if name.startswith((HUB, LOCAL)):
        return timm.create_model(published.architecture, pretrained_cfg=published.config, **options)
    return timm.create_model(name, **options)


def _pretrained(name: str, published: Published, options: dict[str, Any]) -> nn.Module:
    if not any(map(published.config.get, ("url", "file", "hf_hub_id"))):
        raise InputError(f"timm has no pretrained weights for '{name}'. Set model.pretrained=false.")
    model = _read(name, "weights", lambda: timm.create_model(name, pretrained=True, **options))
    if options["num_classes"] == published.config.get("num_classes"):  # timm then keeps the published head
        heads = model.get_classifier()  # type: ignore[operator]
        for layer in nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.reset_parameters()
    return model


def _registered(name: str) -> Published:
    architecture = name.split(".")[0]
    if current := get_deprecated_models().get(name):
        raise InputError(f"'{name}' is a name that timm has retired. Set model.name={current}.")
    if not timm.is_model(architecture):
        near = get_close_matches(name, ["cnn-32", "wrn-28-2", *timm.list_models()], n=1)
        raise InputError(
            f"Unknown model '{name}'. {suggest(name, near) + ' ' if near else ''}A model is wrn-DEPTH-WIDTH, "
            "[strided-]cnn-WIDTH, a timm name, hf-hub:OWNER/NAME, local-dir:PATH, either after open-clip:, or "
            "module:function."
        )
    tagged = timm.list_pretrained(f"{architecture}.*")
    if name != architecture and name not in tagged:
        raise InputError(f"timm has no '{name}'. {suggest(name, tagged or [architecture])}")
    config = timm.get_pretrained_cfg(name)
    return Published(architecture, {}, config.to_dict() if config else {})


def _from_repository(name: str) -> Published:
    def read() -> Any:
        if name.startswith(HUB):
            return load_model_config_from_hf(name.removeprefix(HUB))
        return load_model_config_from_path(Path(name.removeprefix(LOCAL)))

    try:
        config, architecture, model_args = _read(name, "config.json", read)
    except KeyError:
        raise InputError(
            f"'{name}' is not in timm's format: its config.json names no `architecture`. "
            "timm's own copies are at hf-hub:timm/NAME. For a CLIP model, put open-clip: in front of the name. "
            "For any other, use module:function."
        ) from None
    usual = _registered(architecture).config
    return Published(architecture, model_args, {"fixed_input_size": usual.get("fixed_input_size", False)} | config)


def _read(name: str, what: str, read: Callable[[], T]) -> T:
    if not name.startswith((HUB, LOCAL)):  # a tag of timm's always means the same weights, so the hub need not be asked
        with suppress(Exception), offline():  # the second try says what is wrong
            return read()
    if not name.startswith(LOCAL):
        otherwise = "change model.name" if name.startswith(HUB) else "set model.pretrained=false"
        return from_hub(read, f"the {what} of '{name}'", otherwise)
    try:
        return read()
    except KeyError:
        raise
    except Exception as error:  # each kind of file has errors of its own
        require_no_lfs_pointer(Path(name.removeprefix(LOCAL)))
        raise InputError(
            f"Cannot read the {what} of '{name}': {str(error).splitlines()[0]:.200}. "
            "Name a folder with timm's config.json and model.safetensors."
        ) from error
