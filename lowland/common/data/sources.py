"""Finds the reader for what `data.source` names."""

from dataclasses import replace
from pathlib import Path

from lowland.common.data.digits import digits
from lowland.common.data.images import Source
from lowland.common.data.torchvision_files import from_torchvision
from lowland.common.errors import InputError, suggest

BUILT_IN = {"digits": digits}
ON_THE_HUB = {
    "cifar10": "uoft-cs/cifar10",
    "cifar100": "uoft-cs/cifar100",
    "svhn": "ufldl-stanford/svhn/cropped_digits",
    "stl10": "jxie/stl10",
    "fashion-mnist": "zalando-datasets/fashion_mnist",
}
KNOWN = [*BUILT_IN, *ON_THE_HUB]


def absolute(location: str) -> str:
    """A location that means the same from any working directory. A known name wins over a folder of that name."""
    if location in KNOWN or location.startswith("hf:"):
        return location
    return str(Path(location).expanduser().resolve())


def read_source(location: str) -> Source:
    if location in BUILT_IN:
        return BUILT_IN[location]()
    if location in ON_THE_HUB or location.startswith("hf:"):
        from lowland.common.data.huggingface import from_id  # `datasets` takes seconds to import

        source = from_id(ON_THE_HUB.get(location) or location.removeprefix("hf:"))
        return {part: replace(shelf, gray=location == "fashion-mnist") for part, shelf in source.items()}
    return _read_folder(Path(location))


def _read_folder(folder: Path) -> Source:
    if not folder.is_dir():
        raise InputError(
            f"There is no folder {folder}. Give a folder, hf:OWNER/NAME, or a known name. {suggest(folder.name, KNOWN)}"
        )
    if source := from_torchvision(folder):
        return source
    if any(folder.glob("*.parquet")) or any(folder.glob("*/*.parquet")):
        from lowland.common.data.huggingface import from_parquet

        return from_parquet(folder)
    raise InputError(f"{folder} holds neither parquet files nor a data set that torchvision downloaded.")
