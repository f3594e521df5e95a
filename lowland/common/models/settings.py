"""The `model` section of a recipe."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, NonNegativeInt

from lowland.common.settings import Decay, Settings
from lowland.common.utils.user_code import is_reference


class ModelSettings(Settings):
    name: str = "wrn-28-2"
    """`wrn-DEPTH-WIDTH`, `cnn-WIDTH`, a timm name, or `module:function`, called with `(num_classes, in_chans)`."""
    pretrained: bool = False
    """Whether a timm model starts from its published weights, with a fresh head."""
    start_from: Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().resolve()))] | None = None
    """The folder of a finished run of the same model, whose weights this one starts from, with a fresh head."""
    fit_head: bool = False
    """Whether the head is first fitted to the features of some labeled images, which gives a short run a head start."""
    dropout: Decay = 0.0
    """Dropout before the head."""
    freeze_share: Decay = 0.0
    """The share of the layers, from the input on, that keep their weights. 0.5 is a ResNet-18's first two stages."""
    freeze_batchnorm: bool = False
    """Whether BatchNorm keeps the statistics that it starts with. Its scale and shift still train."""
    prompts: NonNegativeInt = 0
    """Learned tokens for each layer of a timm ViT. With any, only they and the head train (visual prompt tuning)."""

    @property
    def is_user_code(self) -> bool:
        return is_reference(self.name)

    def named(self, name: str | None) -> Self:
        """These settings for any other model, less what does not apply to it."""
        if name is None:
            return self
        if re.fullmatch(r"(wrn|cnn)-[\d-]+", name):
            return type(self)(name=name, dropout=self.dropout)
        return self.model_copy(update={"name": name, "start_from": None})
