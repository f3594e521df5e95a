"""The keys of a recipe that belong to no method part."""

import math
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt
from torch import nn

from lowland.common.engine.optimizer import OptimizerSettings
from lowland.common.settings import Decay, Range
from lowland.data.settings import DataSettings
from lowland.models.int8 import quantizable_layers
from lowland.models.settings import OPEN_CLIP, ModelSettings
from lowland.utils import hardware
from lowland.utils.settings import Role, Settings


class RunSettings(Settings):
    has_domains: ClassVar[bool] = False

    task: Annotated[str, Role.SOUP]
    """`ssl` or `domaingen`."""
    method: str = "erm"
    """Parts joined by `+`, in any order."""
    parts: dict[str, str] = Field(default={})
    """Your own parts, each as `NAME: module:Class`. `method` can then name them, and `NAME` is their section."""
    seed: NonNegativeInt = 0
    """Seeds the weights, the order and the augmentation, and the split unless `data.split_seed` is set."""
    steps: NonNegativeInt = 2**20
    """The number of updates. With 0, the model is its fitted head."""
    batch_size: PositiveInt = 64
    """The number of labeled images in a step, over all processes."""
    micro_batch: Annotated[PositiveInt | None, Role.COMPUTE] = None
    """Saves memory by cutting each process's batch into pieces of this many labeled images. Each piece has a matching
    share of the unlabeled images."""
    perturbation: Literal["shared", "local"] = "shared"
    """How parts such as SAM and IAM perturb the weights. `shared` finds one perturbation for the whole batch. `local`
    finds one for each process and micro-batch."""
    sync_batchnorm: Annotated[Literal["auto"] | bool, Role.SETTLED] = "auto"
    """Whether BatchNorm takes its statistics over all processes. `auto` does on GPUs."""
    label_smoothing: Decay = 0.0
    """The share of each label that is spread evenly over all classes. Pseudo-labels stay hard."""
    ema: Decay | None = 0.999
    """The decay of the weight average that is evaluated and saved. `null` uses the raw weights."""
    device: Annotated[str, AfterValidator(hardware.checked_device), Role.COMPUTE] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` is a GPU where there is one that torch can run on."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "int8"], Role.SETTLED] = "auto"
    """`fp32`, `bf16` or `fp16`, for training, embedding and prediction, or `int8`, in which an x86 CPU embeds with a
    frozen ViT. `auto` is int8 for that on a CPU without AMX. Else it is bf16 where that is native, or fp32."""
    compile: Annotated[Literal["auto"] | bool, Role.COMPUTE] = "auto"
    """Whether to use `torch.compile`. `auto` does when the run is long enough to repay it, and on a GPU
    only within a CUDA graph."""
    cuda_graph: Annotated[Literal["auto"] | bool, Role.COMPUTE] = "auto"
    """Whether to replay the step as a CUDA graph. `auto` does if every part is static, and the model
    is not your own code."""
    workers: Annotated[Literal["auto"] | NonNegativeInt, Role.COMPUTE] = "auto"
    """The number of processes that load images for each training process. It changes no result."""
    log_every: Annotated[PositiveInt, Role.LOGGING] = 128
    """Steps between lines of the log. A line holds the means since the last one."""
    evaluate_every: PositiveInt | None = 1024
    """Steps between evaluations. The run keeps the evaluated step that does best on the validation images. A fitted
    head is evaluated at step 0 too. `null` evaluates the last step alone."""
    checkpoint_every: Annotated[PositiveInt, Role.COMPUTE] = 1024
    """Steps between checkpoints."""
    track_curvature: Annotated[bool, Role.LOGGING] = False
    """Whether each evaluation also logs the Hessian's top eigenvalue, its stability threshold and the trajectory
    bound. It changes no result, and needs the `measure` extra."""
    search: dict[str, Any] = Field(default={}, exclude=True)
    """The ranges that `sweep --search` draws from, in place of those beside the keys, as in `{optimizer.lr: [1e-3,
    1e-1]}`. Two numbers are the ends of a range, which is logarithmic if both are positive. Any other list holds the
    choices, and `null` keeps a key as it is."""
    data: DataSettings
    model: ModelSettings = ModelSettings()
    optimizer: OptimizerSettings = OptimizerSettings()

    @property
    def split_seed(self) -> int:
        return self.seed if self.data.split_seed is None else self.data.split_seed

    def objection(self) -> str | None:
        """Why these keys have no meaning together, if they have none."""
        model, data = self.model, self.data
        if len(ways := [f"model.{key}" for key in ("frozen", "lora", "prompts") if getattr(model, key)]) > 1:
            return f"{ways[0]} and {ways[1]} each say which weights train. Turn one of them off."
        if model.frozen and data.augment is not None:
            return "Under model.frozen, each image is embedded once, so data.augment would do nothing. Drop one."
        if self.precision == "int8" and not model.frozen:
            return "No gradient passes through int8. Choose another precision, or set model.frozen=true."
        if model.second and (not model.frozen or model.start_from):
            return "model.second is for a frozen model with its published weights. Set model.second=null."
        if model.second and (model.is_user_code or model.named(model.second).is_user_code):
            return "model.second cannot pair a model of your own code with another. Set it to null."
        if model.fit_head == "text" and not model.name.startswith(OPEN_CLIP):
            example = model.name if model.is_in_repository else "hf-hub:timm/vit_base_patch16_clip_224.openai"
            return (
                f"model.fit_head=text needs a text encoder, and '{model.name}' is read without one. "
                f"For a vision-language model, set model.name={OPEN_CLIP}{example}."
            )
        if model.name.startswith(OPEN_CLIP) and not model.pretrained:
            return f"'{model.name}' always comes with its weights. Set model.pretrained=true."
        if self.track_curvature and self.optimizer.name == "muon":
            return "track_curvature knows no stability threshold for Muon. Drop it, or choose another optimizer.name."
        if not self.steps and not model.fit_head:
            return "With steps=0, nothing would be learned. Raise steps, or set model.fit_head."
        if not self.steps and self.method != "erm":
            return f"With steps=0, method={self.method} would do nothing. Give it some, such as steps=200."
        if not data.imbalance and (data.unlabeled_imbalance or data.unlabeled_largest):
            return "The keys of the unlabeled tail need data.imbalance. Set it, to 1 for even labels."
        if data.imbalance and isinstance(data.labels, list):
            return "Both data.imbalance and the list in data.labels say which images have labels. Drop one."
        if data.pixel_range and data.pixel_range[0] >= data.pixel_range[1]:
            return "data.pixel_range is [BLACK, WHITE] with the lower value first."
        if data.fold >= (data.folds or 1):
            return f"data.fold={data.fold} counts from 0, and must be below data.folds."
        return None

    def search_ranges(self) -> dict[str, Range]:
        """Returns the ranges that this data needs in place of those beside the keys."""
        return {}

    def micro_batches(self, processes: int, images: int) -> int:
        """Returns how many each process has, where a step has this many labeled `images` of a domain."""
        return math.ceil(images / processes / self.micro_batch) if self.micro_batch else 1

    def evaluates_after(self, done: int) -> bool:
        return done % (self.evaluate_every or self.steps) == 0 or done == self.steps

    def logs_after(self, done: int) -> bool:
        return done % self.log_every == 0 or self.evaluates_after(done)

    def precision_on(self, device: torch.device, model: nn.Module) -> hardware.Precision:
        if self.precision not in ("auto", "int8"):
            return self.precision
        int8 = hardware.native_precision("int8", device) if self.model.frozen and quantizable_layers(model) else "fp32"
        if self.precision == "int8" or (int8 == "int8" and not hardware.has_amx()):
            return int8
        return hardware.best_precision(device)

    def workers_on(self, device: torch.device) -> int:
        return hardware.best_workers(device) if self.workers == "auto" else self.workers
