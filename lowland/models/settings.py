"""The `model` section of a recipe."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, field_validator, model_validator

from lowland.utils.files import expanded
from lowland.utils.settings import Role, Settings
from lowland.utils.user_code import is_reference

HUB, LOCAL, OPEN_CLIP = "hf-hub:", "local-dir:", "open-clip:"
Rate = Annotated[float, Field(ge=0, lt=1)]
Folder = Annotated[str, AfterValidator(lambda path: str(expanded(path).resolve()))]


def is_built_in(name: str) -> bool:
    """Whether it names one of Lowland's own networks, which have no pretrained weights."""
    return bool(re.fullmatch(r"(wrn|cnn|strided-cnn)-[\d-]+(relu)?|mnist-cnn", name))


def _true_as_probe(how: bool | str) -> bool | str:
    return "probe" if how is True else how


def _has_place(template: str) -> str:
    if "{}" not in template:
        raise ValueError("must each have {} where the class's name goes")
    return template


class ModelSettings(Settings):
    name: Annotated[str, Role.SOUP] = "wrn-28-2"
    """`wrn-DEPTH-WIDTH[-relu]`, `cnn-WIDTH`, `strided-cnn-WIDTH`, `mnist-cnn`, a timm name, or `module:function`,
    called with `(num_classes, in_chans)`. Or `hf-hub:OWNER/NAME` or `local-dir:PATH`, in timm's format or, with
    `open-clip:` in front, in open_clip's."""
    second: Annotated[str | None, Role.SOUP] = None
    """A second backbone for a frozen model: a timm name, `hf-hub:OWNER/NAME` or `local-dir:PATH`. The head then reads
    the features of both."""
    patches: Annotated[bool, Role.SOUP] = False
    """Whether the head of a frozen timm ViT also reads each channel's maximum over the patches, which shows small
    defects. Under `start_from`, and for any other model, it does nothing."""
    pretrained: Annotated[bool, Role.SOUP] = False
    """Whether a timm model starts from its published weights, with a fresh head. For a model from `hf-hub:` or
    `local-dir:`, the default is `true`."""
    start_from: Annotated[Folder | None, Role.SOUP] = None
    """The folder of a finished run of the same model, whose weights this one starts from, with a fresh head."""
    fit_head: Annotated[bool | Literal["probe", "propagate", "text", "auto"], AfterValidator(_true_as_probe)] = False
    """How the head is fitted before the first step. `probe`, or `true`, is a logistic regression on the labeled images.
    `propagate` also learns from the unlabeled ones. `text` takes no image, and makes the head from the classes' names
    with the text encoder of an `open-clip:` model. `auto` blends those three as held-out labels bear them out."""
    find_other: bool = True
    """Whether `fit_head=auto` looks for unlabeled images of no class, and predicts `other` for similar images."""
    templates: list[Annotated[str, AfterValidator(_has_place)]] = Field(default=["a photo of a {}."], min_length=1)
    """The texts whose mean stands for a class in a head from the names. The class's name takes the place of `{}`."""
    frozen: bool = False
    """Whether only the head trains. Each image is then embedded once, with no augmentation, and a strong view drops
    half of its features."""
    lora: NonNegativeInt = 0
    """The rank of LoRA. Above 0, only LoRA's updates and the head train. The saved model has the updates merged in."""
    dropout: Rate = 0.0
    """The rate of dropout before the head."""
    drop_path: Rate = 0.0
    """Stochastic depth: how often a timm model skips its last block in training. Earlier ones are skipped less."""
    freeze_share: Rate = 0.0
    """The share of the layers, from the input on, that keep their weights. 0.5 is a ResNet-18's first two stages."""
    freeze_batchnorm: bool = False
    """Whether BatchNorm keeps the statistics that it starts with. Its scale and shift still train."""
    prompts: Annotated[NonNegativeInt, Role.SOUP] = 0
    """The number of learned tokens for each layer of a ViT. Above 0, only those tokens and the head train, which is
    visual prompt tuning."""

    @model_validator(mode="before")
    @classmethod
    def _repositories_are_pretrained(cls, keys: Any) -> Any:
        in_repository = isinstance(keys, dict) and str(keys.get("name")).startswith((HUB, LOCAL, OPEN_CLIP))
        return {"pretrained": True} | keys if in_repository else keys

    @field_validator("name", "second")
    @classmethod
    def _absolute(cls, name: str | None) -> str | None:
        library, local, path = (name or "").partition(LOCAL)
        return f"{library}{LOCAL}{expanded(path).resolve()}" if local and library in ("", OPEN_CLIP) else name

    @property
    def is_in_repository(self) -> bool:
        return self.name.startswith((HUB, LOCAL, OPEN_CLIP))

    @property
    def reads_names(self) -> bool:
        """Whether the head can tell a class by its name alone."""
        return self.fit_head in ("text", "auto") and self.name.startswith(OPEN_CLIP)

    @property
    def head_uses_pool(self) -> bool:
        return self.fit_head in ("propagate", "auto")

    @property
    def head_needed_by(self) -> str | None:
        """The first key that needs the head to be one linear layer."""
        return next((f"model.{key}" for key in ("fit_head", "frozen", "lora") if getattr(self, key)), None)

    @property
    def starts_random(self) -> bool:
        """As far as the recipe can tell."""
        return not (self.pretrained or self.start_from or self.is_user_code)

    @property
    def may_change(self) -> bool:
        """Whether its name can come to mean other weights or code, since they lie in the user's hands."""
        is_local = any(name.removeprefix(OPEN_CLIP).startswith(LOCAL) for name in (self.name, self.second or ""))
        return bool(self.start_from or self.is_user_code or is_local)

    @property
    def is_user_code(self) -> bool:
        return is_reference(self.name)

    @property
    def trial_batch(self) -> int:
        """How many images it takes to try the model. In a user's code, a `squeeze` may drop a batch of one."""
        return 2 if self.is_user_code else 1

    def named(self, name: str | None) -> Self:
        """These settings for any other model, less what does not apply to it."""
        if name is None:
            return self
        if is_built_in(name):
            return type(self)(name=name, dropout=self.dropout)
        fit_head = "probe" if self.fit_head == "text" and not name.startswith(OPEN_CLIP) else self.fit_head
        return self.model_copy(update={"name": name, "second": None, "start_from": None, "fit_head": fit_head})


def pretrained_args(settings: ModelSettings) -> dict[str, float]:
    """What timm gives a model only along with its weights, and so must be told when it is built again."""
    return {"bn_eps": 1e-3} if settings.pretrained and settings.name.split(".")[0] == "fbnetc_100" else {}
