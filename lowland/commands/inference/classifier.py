"""A run's selected model, with its class names and preprocessing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lowland.commands.inference.files import checked_pixels, classified
from lowland.commands.inference.summary import Summary, thresholds_for
from lowland.data.decoding import PixelRange, open_image
from lowland.data.images import Pixels
from lowland.data.sources.columns import ReaderOptions
from lowland.data.sources.listing import images_in
from lowland.models.backbone import Backbone
from lowland.models.build import Blueprint, build_backbone
from lowland.models.layers import has_added_head
from lowland.models.passed_model import was_made_here
from lowland.models.scoring import chunk_size
from lowland.models.settings import pretrained_args
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import stored_recipe
from lowland.utils import hardware
from lowland.utils.files import expanded
from lowland.utils.messages import InputError
from lowland.utils.randomness import seeded
from lowland.utils.user_code import PYTHON

ImageLike = bytes | str | PathLike[str] | Image.Image | Pixels


class _Pair(NamedTuple):
    label: str | None
    confidence: float


class Prediction(_Pair):
    """Unpacks as `label, confidence`. The label is None where the model abstains."""

    path: str | None = None
    """The image's file, if it came from one."""


class Classifier(nn.Module):
    """Maps images of shape [N, C, H, W], with values from 0 to 1, to logits. It normalizes them itself."""

    _mean: Tensor
    _std: Tensor

    def __init__(self, backbone: Backbone, classes: list[str], pixel_range: PixelRange, run: RunFolder) -> None:
        super().__init__()
        self.run = run
        self.backbone = backbone
        self.classes = classes
        self.pixel_range = pixel_range
        self._model = backbone.model  # so that it moves with this module
        self.register_buffer("_mean", torch.tensor(backbone.preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("_std", torch.tensor(backbone.preprocessing.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self._model(self.normalized(images))

    def prepare(self, images: Iterable[ImageLike]) -> Tensor:
        """Returns the model's input for paths, PIL images or arrays of bytes, resized as in evaluation."""
        resized = partial(checked_pixels, self.backbone.preprocessing)
        pixels = torch.from_numpy(np.stack([resized(open_image(each, self.pixel_range), each) for each in images]))
        return pixels.to(self._mean.device).permute(0, 3, 1, 2).contiguous().to(self._mean.dtype) / 255

    def predict(
        self, images: Iterable[ImageLike] | ImageLike | Tensor, accuracy: float | None = None
    ) -> list[Prediction]:
        """Returns the likeliest class of each image, in order. `images` may also be a folder, or a DataFrame of paths.

        A tensor of floats [N, C, H, W] is taken to be prepared already. With an `accuracy`, the least sure images get
        no label, so that the labels left are that often right.
        """
        thresholds = None if accuracy is None else thresholds_for(self.run, self.classes, accuracy)
        summary = self.summary() if accuracy else Summary(self.classes, None, None)
        paths = list[str | None]()
        for logits, features, own_paths in self._outputs(images):
            summary.add(logits, features)
            paths += own_paths
        kept = summary.vouched_for(thresholds, accuracy) if accuracy and thresholds is not None else [True] * len(paths)
        predictions = []
        for label, confidence, is_kept, path in zip(summary.predicted, summary.confidence, kept, paths, strict=True):
            predictions.append(Prediction(self.classes[label] if is_kept else None, confidence))
            predictions[-1].path = path
        return predictions

    def summary(self) -> Summary:
        """Returns an empty summary, which compares images with those of the run."""
        return Summary(self.classes, self.run.read_held_out(), self.run.read_appearance())

    def features(self, images: Iterable[ImageLike] | ImageLike | Tensor) -> Tensor:
        """Returns the head's input for each image, as [N, D]. `images` is what `predict` takes."""
        none = self._mean.new_empty(0, self.backbone.linear.in_features)
        return torch.cat([none, *(features for _, features, _ in self._outputs(images))])

    def normalized(self, images: Tensor) -> Tensor:
        return (images - self._mean) / self._std

    def _outputs(self, images: Any) -> Iterator[tuple[Tensor, Tensor, Sequence[str | None]]]:
        """Yields the logits and the features a chunk at a time, with the path of each image that has one."""
        if isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point():
            if images.numel() and not -0.1 <= images.min() <= images.max() <= 1.1:
                raise InputError("The model takes values from 0 to 1, and normalizes them itself. Drop Normalize.")
            yield *self.backbone.logits_and_features(self.normalized(images.to(self._mean))), [None] * len(images)
            return
        for are_files, rest in groupby(_each_image(images), lambda each: isinstance(each, str)):
            if are_files:
                for files in classified(self.backbone, self.pixel_range, list(map(str, rest))):
                    if files.faults:
                        raise InputError(next(iter(files.faults.values())))
                    yield files.logits, files.features, files.paths
            while chunk := list(islice(rest, chunk_size(self.backbone.preprocessing))):
                yield *self.backbone.logits_and_features(self.normalized(self.prepare(chunk))), [None] * len(chunk)


def load(run: str | PathLike[str], *, trust_code: bool = False) -> Classifier:
    """Returns the selected model of the run in the folder `run`, on the CPU and in evaluation mode.

    A run whose model is a `module:function` is refused without `trust_code`, since loading it runs that code.
    So is one whose model was passed to `train` in another process.
    """
    return load_on(torch.device("cpu"), RunFolder(expanded(run)), trust_code)


def load_on(device: torch.device, folder: RunFolder, trust_code: bool) -> Classifier:
    """Loads a run's model on a device. It predicts at the run's precision, if the device has instructions for that."""
    folder.require_model()
    run_settings = stored_recipe(folder).settings
    settings = run_settings.model.model_copy(update={"pretrained": False})
    pickle = {settings.name: folder.read_pickle()} if settings.name.startswith(PYTHON) else {}
    if settings.is_user_code and not (trust_code or any(map(was_made_here, pickle.values()))):
        raise InputError(
            f"Loading {folder.path} would run the code in '{folder.pickle if pickle else settings.name}'. "
            "If you trust it, add --trust-code (in Python, trust_code=True)."
        )
    if not (stored := folder.read_split()):
        raise InputError(f"{folder.path} has no {folder.split.name}, which names its classes. Restore it from a copy.")
    saved = folder.read_model()
    blueprint = Blueprint(
        settings,
        len(stored["classes"]),
        saved.preprocessing.channels,
        saved.preprocessing.size,
        keeps_size=True,
        linear_head=has_added_head(saved.weights),
        timm_args=saved.timm_args or {"model_args": pretrained_args(run_settings.model)},
        passed=pickle,
    )
    with seeded(0):  # so that the caller's random state stays as it is
        backbone = build_backbone(blueprint)
    precision = hardware.native_precision(saved.precision, device)
    backbone = replace(backbone, preprocessing=saved.preprocessing, precision=precision)
    try:
        backbone.model.load_state_dict(saved.weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise InputError(
            f"{folder.model} does not fit '{settings.name}', which {folder.config.name} names: {cause:.200}"
        ) from error
    classifier = Classifier(backbone, stored["classes"], saved.pixel_range, RunFolder(folder.path.absolute()))
    return classifier.to(device).eval()


def load_as_trained(device: torch.device, run: RunFolder, trust_code: bool) -> Backbone:
    """Loads a run's model as training left it, before calibration scaled its head."""
    backbone = load_on(device, run, trust_code).backbone
    if backbone.head:
        backbone.scale_logits(run.read_temperature())
    return backbone


def _each_image(images: Any) -> Iterator[ImageLike]:
    if hasattr(images, "columns"):  # a DataFrame
        if not (column := ReaderOptions().find("image", list(map(str, images.columns)), "the DataFrame")):
            raise InputError("The DataFrame has no column `path`. Pass the column that holds the images.")
        images = images[column]
    if isinstance(images, bytes | str | PathLike | Image.Image) or _is_one_array(images):
        images = [images]
    for each in images:
        if isinstance(each, str | PathLike):
            path = expanded(each)
            yield from images_in(path) if path.is_dir() else [str(path)]
        else:
            yield each


def _is_one_array(images: object) -> bool:
    if isinstance(images, Tensor):
        return images.ndim < 4
    return isinstance(images, np.ndarray) and (images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4))
