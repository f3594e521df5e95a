"""Files of arrays: NumPy's .npz archives, as MedMNIST and Keras have them, and those that torchvision downloads.

torchvision's own classes insist on a folder name and a checksum, and unpickle freely.
"""

import gzip
import pickle
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lowland.data.decoding import DEPTH, open_image, require_contrast
from lowland.data.images import UNKNOWN, Arrays, Pixels
from lowland.data.sources.base import Categories, Source, SourceSplit
from lowland.data.sources.columns import ReaderOptions
from lowland.data.sources.digits import DIGITS
from lowland.data.sources.names import SPLITS
from lowland.data.sources.python import categories_of
from lowland.utils.messages import InputError, note, some

KINDS = dict.fromkeys(("images", "image", "imgs", "x", "data"), "images")
KINDS |= dict.fromkeys(("labels", "label", "y", "targets", "target"), "labels")
FASHION = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
ARRAY_BUILDERS = {
    ("_codecs", "encode"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
}


def from_npz(path: Path, reading: ReaderOptions) -> Source:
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
    return {name: _npz_split(each["images"], each.get("labels"), path, reading) for name, each in by_split.items()}


def _npz_split(images: np.ndarray, labels: np.ndarray | None, path: Path, reading: ReaderOptions) -> SourceSplit:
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


class ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in ARRAY_BUILDERS:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not an array")
        return super().find_class(module, name)


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return ArrayUnpickler(file, encoding="latin1").load()


def _source_split(pixels: Pixels, labels: Any, classes: list[str]) -> SourceSplit:
    if len(pixels) != len(labels):
        raise ValueError(f"there are {len(pixels):,} images for {len(labels):,} labels")
    return SourceSplit(Arrays(pixels), Categories(np.asarray(labels, np.int64), classes), gray=pixels.ndim == 3)


def _cifar(paths: list[Path], key: str, classes: list[str]) -> SourceSplit:
    batches = [_unpickle(path) for path in paths]
    pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return _source_split(np.ascontiguousarray(pixels), np.concatenate([batch[key] for batch in batches]), classes)


def _cifar10(folder: Path) -> Source:
    classes = _unpickle(folder / "batches.meta")["label_names"]
    names = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
    return {split: _cifar([folder / name for name in files], "labels", classes) for split, files in names.items()}


def _cifar100(folder: Path) -> Source:
    classes = _unpickle(folder / "meta")["fine_label_names"]
    return {split: _cifar([folder / split], "fine_labels", classes) for split in ("train", "test")}


def _svhn(folder: Path) -> Source:
    from scipy.io import loadmat

    if (extra := folder / "extra_32x32.mat").exists():
        note(f"Leaving out SVHN's extra images, in {extra}.")
    files = {split: loadmat(folder / f"{split}_32x32.mat") for split in ("train", "test")}
    return {  # the digit 0 is stored as 10
        split: _source_split(np.ascontiguousarray(file["X"].transpose(3, 0, 1, 2)), file["y"].ravel() % 10, DIGITS)
        for split, file in files.items()
    }


def _stl10(folder: Path) -> Source:
    classes = (folder / "class_names.txt").read_text().split()
    source = {}
    for split in ("train", "test", "unlabeled"):
        # Stored by column. The 2.6 GB of unlabeled images stay on disk.
        pixels = np.memmap(folder / f"{split}_X.bin", np.uint8, "r").reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1)
        if split == "unlabeled":
            labels = np.full(len(pixels), UNKNOWN)
        else:
            labels = np.fromfile(folder / f"{split}_y.bin", np.uint8) - 1
        source[split] = _source_split(pixels, labels, classes)
    return source


def _idx(folder: Path) -> Source:
    def read(name: str, header: int) -> Pixels:
        path = folder / name
        content = path.read_bytes() if path.exists() else gzip.decompress(path.with_suffix(".gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    # Fashion-MNIST and MNIST have the same file names, so only the folder tells them apart.
    classes = FASHION if "fashion" in (folder.parent.name + folder.name).lower() else DIGITS
    return {
        split: _source_split(
            read(f"{prefix}-images-idx3-ubyte", 16).reshape(-1, 28, 28), read(f"{prefix}-labels-idx1-ubyte", 8), classes
        )
        for split, prefix in (("train", "train"), ("test", "t10k"))
    }


# Each set's reader, by a file that only it has.
READERS: dict[str, Callable[[Path], Source]] = {
    "batches.meta": _cifar10,
    "meta": _cifar100,
    "train_32x32.mat": _svhn,
    "train_X.bin": _stl10,
    "train-images-idx3-ubyte": _idx,
    "train-images-idx3-ubyte.gz": _idx,
}
SUBFOLDERS = (".", "cifar-10-batches-py", "cifar-100-python", "stl10_binary", "FashionMNIST/raw", "raw")


def from_torchvision(root: Path) -> Source | None:
    """The set in `root`, or in the folder that torchvision made under it. None if there is none."""
    found = {root / sub: read for sub in SUBFOLDERS for name, read in READERS.items() if (root / sub / name).is_file()}
    found = {folder: read for folder, read in found.items() if read is not _cifar100 or (folder / "train").is_file()}
    if not found:
        return None
    folder, read = next(iter(found.items()))
    # SVHN has no folder of its own, so naming the root is the only way to ask for it.
    if len(found) > 1 and folder != root:
        raise InputError(f"{root} holds several data sets. Name one of: {', '.join(map(str, found))}.")
    try:
        return read(folder)
    except Exception as error:  # a damaged pickle, archive or MATLAB file can raise almost anything
        raise InputError(f"The data set in {folder} is incomplete or damaged. Download it again. ({error})") from error
