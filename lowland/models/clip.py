"""Vision-language models, read through open_clip. Their image encoder, CLIP's or SigLIP's, becomes a timm ViT.

So a saved model needs neither open_clip nor the text encoder, and all that works on timm's models works on it.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import hf_hub_download
from open_clip.tokenizer import get_clean_fn
from timm.models import is_model_in_modules
from timm.models.vision_transformer import checkpoint_filter_fn
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowland.models.settings import HUB, LOCAL, OPEN_CLIP
from lowland.utils.files import require_no_lfs_pointer
from lowland.utils.hub import from_hub
from lowland.utils.messages import InputError, progress

PLAIN_VIT = ("image_size", "patch_size", "layers", "width", "head_width", "mlp_ratio", "patch_dropout", "output_tokens")
"""The keys in which an image encoder may differ from that of OpenAI's CLIP."""
CROP_MODE = {"shortest": "center", "longest": "border", "squash": "squash"}
"""timm's name for each of open_clip's ways to resize."""
TEXTS_AT_ONCE = 64


class Clip:
    def __init__(self, name: str) -> None:
        self.config, self.model, self.tokenizer = _read(name)
        own = open_clip.get_model_preprocess_cfg(self.model)
        self.preprocessing = {"mean": own["mean"], "std": own["std"], "crop_mode": CROP_MODE[own["resize_mode"]]}
        """As keys of timm's `pretrained_cfg`."""
        self._encoded: dict[str, Tensor] = {}

    @property
    def reads_only_english(self) -> bool:
        """A model of many languages has a far larger vocabulary."""
        return bool(open_clip.CLIPTextCfg(**self.config["text_cfg"]).vocab_size < 100_000)

    def timm_args(self) -> dict[str, Any]:
        """Returns what `timm_model` needs to build the image encoder."""
        vision = open_clip.CLIPVisionCfg(**self.config["vision_cfg"])
        if vision.timm_model_name:
            return {"architecture": vision.timm_model_name}
        model_args = {
            "patch_size": vision.patch_size,
            "embed_dim": vision.width,
            "depth": vision.layers,
            "num_heads": vision.width // vision.head_width,
            "mlp_ratio": vision.mlp_ratio,
            "act_layer": "quick_gelu" if self.config.get("quick_gelu") else "gelu",
        }
        projection = self.config["embed_dim"]
        return {"architecture": "vit_base_patch16_clip_224", "model_args": model_args, "projection": projection}

    def move_image_encoder(self, into: nn.Module) -> None:
        """Moves the image encoder's weights into a model that was built by `timm_args`. The text encoder stays."""
        if trunk := getattr(self.model.visual, "trunk", None):  # SigLIP's, which is timm's already
            weights = checkpoint_filter_fn(trunk.state_dict(), into)  # type: ignore[arg-type]
        else:
            weights = checkpoint_filter_fn(self.model.state_dict(), into)  # type: ignore[arg-type]
            weights["fc_norm.weight"] = weights["head.weight"]  # timm takes the projection for a head
        into.load_state_dict(weights | into.get_submodule("head").state_dict(prefix="head."))
        del self.model.visual

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        """Returns the texts' features [N, D]. The length of each is the model's logit scale."""
        new = [text for text in dict.fromkeys(texts) if text not in self._encoded]
        with progress("reading the names", len(new), "texts") as bar:
            for start in range(0, len(new), TEXTS_AT_ONCE):
                some = new[start : start + TEXTS_AT_ONCE]
                features = self.model.encode_text(self.tokenizer(some), normalize=True)
                self._encoded |= dict(zip(some, self.model.logit_scale.exp() * features, strict=True))
                bar.advance(len(some))
        return torch.stack([self._encoded[text] for text in texts])


def _read(name: str) -> tuple[dict[str, Any], Any, Any]:
    """Returns the configuration, the model and the tokenizer."""
    place = name.removeprefix(OPEN_CLIP)
    if place.startswith(HUB):
        return from_hub(partial(_load, name), f"the model '{name}'", "change model.name")
    if not place.startswith(LOCAL):
        raise InputError(f"Write '{name}' as {OPEN_CLIP}{HUB}OWNER/NAME, or as {OPEN_CLIP}{LOCAL}PATH.")
    try:
        return _load(name)
    except OSError as error:
        require_no_lfs_pointer(Path(place.removeprefix(LOCAL)))
        raise InputError(
            f"Cannot read '{name}': {str(error).splitlines()[0]:.200}. "
            "Name a folder with open_clip_config.json and open_clip_model.safetensors."
        ) from error


def _load(name: str) -> tuple[dict[str, Any], Any, Any]:
    place = name.removeprefix(OPEN_CLIP)
    try:
        config = open_clip.get_model_config(place)
        _require_known_vit(name, config["vision_cfg"])
        tokenizer = _tokenizer(place, config["text_cfg"])
        with _WithoutRandomWeights():
            return config, open_clip.create_model(place, require_pretrained=True).eval(), tokenizer
    except InputError:
        raise
    except Exception as error:  # open_clip has errors of many kinds for files that are missing or damaged
        raise OSError(str(error)) from error


class _WithoutRandomWeights(TorchFunctionMode):
    """Skips the draws of first weights, which take seconds, where all weights are then read from a file."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


def _tokenizer(place: str, config: dict[str, Any]) -> Callable[[list[str]], Tensor]:
    """Returns the function from texts to tokens. For SigLIP's, open_clip would need all of `transformers`."""
    if not (repository := config.get("hf_tokenizer_name")):
        return open_clip.get_tokenizer(place)

    def read(name: str) -> str:
        file = Path(place.removeprefix(LOCAL), name) if place.startswith(LOCAL) else hf_hub_download(repository, name)
        return Path(file).read_text("utf-8")

    tokenizer, length = Tokenizer.from_str(read("tokenizer.json")), config["context_length"]
    padding = json.loads(read("tokenizer_config.json"))["pad_token"]
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(padding), length=length)
    tokenizer.enable_truncation(length)
    clean = get_clean_fn(config.get("tokenizer_kwargs", {}).get("clean", "whitespace"))
    return lambda texts: torch.tensor([tokenizer.encode(clean(text)).ids for text in texts])


def _require_known_vit(name: str, vision: dict[str, Any]) -> None:
    plain = open_clip.CLIPVisionCfg(**{key: vision[key] for key in PLAIN_VIT if key in vision})
    own = open_clip.CLIPVisionCfg(**vision)
    is_timms_vit = is_model_in_modules(own.timm_model_name or "", ["vision_transformer"])
    is_siglip = is_timms_vit and (own.timm_pool, own.timm_proj) == ("map", "none")
    if not (is_siglip or (own == plain and isinstance(plain.layers, int))):
        raise InputError(
            f"The image encoder of '{name}' is no vision transformer of CLIP's or SigLIP's design. "
            "Choose one that is, such as a ViT-B/16 or ViT-L/14 of SigLIP 2, OpenAI, LAION, DataComp or MetaCLIP."
        )
