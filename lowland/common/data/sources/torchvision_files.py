"""The files that torchvision downloads. Its own classes insist on a folder name and a checksum, and unpickle freely."""

import gzip
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lowland.common.data.images import UNKNOWN, Arrays, Pixels
from lowland.common.data.sources.base import Categories, Source, SourceSplit
from lowland.common.data.sources.mnist import DIGITS
from lowland.common.utils.console import note
from lowland.common.utils.errors import InputError

FASHION = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
ARRAY_BUILDERS = {
    ("_codecs", "encode"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
}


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
