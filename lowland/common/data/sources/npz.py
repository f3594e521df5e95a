"""NumPy's .npz archives of images and labels, as MedMNIST and Keras have them."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from lowland.common.data.decoding import DEPTH, open_image, require_contrast
from lowland.common.data.images import Arrays
from lowland.common.data.sources.aliases import SPLITS
from lowland.common.data.sources.base import Categories, Source, SourceSplit
from lowland.common.data.sources.columns import Reading
from lowland.common.data.sources.python import categories_of
from lowland.common.utils.errors import InputError, some

KINDS = dict.fromkeys(("images", "image", "imgs", "x", "data"), "images")
KINDS |= dict.fromkeys(("labels", "label", "y", "targets", "target"), "labels")


def from_npz(path: Path, reading: Reading) -> Source:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except Exception as error:  # a damaged archive can raise almost anything
        raise InputError(f"Cannot read {path} ({error}). Save plain arrays in it, with numpy.savez.") from error
    by_split: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    ignored = []
    for key, array in arrays.items():
        words = re.split(r"[\W_]+", key.lower())
        kinds = [KINDS[word] for word in words if word in KINDS]
        if len(kinds) == 1 and (split := SPLITS.get("_".join(word for word in words if word not in KINDS) or "train")):
            by_split[split][kinds[0]] = array
        else:
            ignored.append(key)
    if not by_split or not all("images" in each for each in by_split.values()):
        raise InputError(f"{path} holds {some(arrays, 8)}. Name them images and labels, or train_images and so on.")
    lengths = {len(each["images"]) for each in by_split.values()}
    if unused := [key for key in ignored if arrays[key].ndim > 2 or set(arrays[key].shape[:1]) & lengths]:
        reading.account.doubt(
            f"{path} has the arrays {some(unused)}, which would go unused. Name splits as in test_images and "
            "test_labels, list origins in a manifest, and leave the rest out."
        )
    return {name: _source_split(each["images"], each.get("labels"), path, reading) for name, each in by_split.items()}


def _source_split(images: np.ndarray, labels: np.ndarray | None, path: Path, reading: Reading) -> SourceSplit:
    pixel_range = reading.pixel_range
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    has_image_shape = images.ndim >= 3 and images.shape[3:] in ((), (1,), (3,), (4,))
    if images.dtype.kind not in "iuf" or not has_image_shape or not len(images):
        raise InputError(f"The images in {path} must be [N, H, W] or [N, H, W, C] numbers, not {list(images.shape)}.")
    if images.dtype != np.uint8 and not pixel_range:
        raise InputError(
            f"The images in {path} are {images.dtype}, from {images.min():g} to {images.max():g}. "
            "Say what is black and white: data.pixel_range=[BLACK,WHITE]."
        )
    opened = [open_image(image, pixel_range) for image in images]
    require_contrast([image.info[DEPTH] for image in opened if DEPTH in image.info], f"the images in {path}")
    pixels = np.stack(list(map(np.asarray, opened)))
    categories = Categories.unknown(len(pixels)) if labels is None else _categories(labels, len(pixels), path)
    return SourceSplit(Arrays(pixels), categories, gray=pixels.ndim == 3)


def _categories(labels: np.ndarray, count: int, path: Path) -> Categories:
    if labels.shape[:1] != (count,):
        raise InputError(f"{path} has labels of shape {list(labels.shape)} for {count:,} images.")
    labels = labels.reshape(count, -1)
    if labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(
                f"{path} has {labels.shape[1]} labels for each image, and not one-hot. An image has one class."
            )
        labels = labels.argmax(1)
    return categories_of((labels.astype(str) if labels.dtype.kind == "S" else labels).ravel().tolist())
