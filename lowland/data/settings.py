"""The `data` section of a recipe."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from lowland.data.preprocessing import Size
from lowland.data.sources.columns import Columns
from lowland.data.sources.digits import BUILT_IN
from lowland.data.sources.folders import Layout
from lowland.utils.files import expanded
from lowland.utils.messages import InputError
from lowland.utils.settings import Name, Role, Settings
from lowland.utils.user_code import PYTHON
from lowland.utils.yaml_text import flatten

MOST_CLASSES = 50_000
ON_THE_HUB = {
    "cifar10": "uoft-cs/cifar10",
    "cifar100": "uoft-cs/cifar100",
    "svhn": "ufldl-stanford/svhn/cropped_digits",
    "stl10": "jxie/stl10",
    "fashion-mnist": "zalando-datasets/fashion_mnist",
    "pacs": "flwrlabs/pacs",
    "office-home": "flwrlabs/office-home",
    "domainnet": "wltjr1007/DomainNet",
}


def is_path(location: str) -> bool:
    """Whether a location is a path. A known name wins over a folder of that name, which `./name` reaches."""
    return not (location in BUILT_IN or location in ON_THE_HUB or location.startswith(("hf:", PYTHON)))


def require_unambiguous(location: str) -> None:
    """Refuses a known name that the user gave while a folder has that name too."""
    if not is_path(location) and Path(location).is_dir():
        raise InputError(
            f"'{location}' is both a folder here and a data set that Lowland knows. For the folder, write "
            f"./{location}. For the data set, rename the folder, or work in another one."
        )


def absolute(location: str) -> str:
    """Returns the location in a form that means the same from any working directory."""
    return str(expanded(location).resolve()) if is_path(location) else location


Location = Annotated[Name, AfterValidator(absolute)]
# Not a `Name`: here a number is a fraction, and one out of range must not pass for a folder.
Holdout = Annotated[float, Field(gt=0, lt=1)] | Annotated[str, AfterValidator(absolute)] | None

Side = Annotated[int, Field(ge=8, le=4096)]
ImageSize = Annotated[
    Side | Annotated[list[Side], Field(min_length=2, max_length=2)],
    AfterValidator(lambda size: size[0] if isinstance(size, list) and size[0] == size[1] else size),
]


def _one_name(words: dict[str, str]) -> dict[str, str]:
    if len(words) != 1:
        raise ValueError("must each be a name, or one name with its words")
    return words


NameWithWords = Annotated[dict[Name, Name], AfterValidator(_one_name)]


class DataSettings(Settings):
    usual_layout: ClassVar[Layout] = "class"

    source: Annotated[Location, Role.LOCATION]
    """Where the images are: a folder, a manifest file, `hf:OWNER/NAME`, or a known name such as `cifar10`."""
    classes: list[Name | NameWithWords] | None = None
    """The classes' names, as a list, or as a text file with a name on each line. A mapping such as `{A1: backpack}`
    also gives the words that a text encoder reads for each class. With names, `data.source` needs no labels. `null`
    takes the names from the labels."""
    make: Literal["RotatedMNIST", "ColoredMNIST"] | None = None
    """One of DomainBed's two sets, `RotatedMNIST` or `ColoredMNIST`, to make from the MNIST in `source`."""
    layout: Layout | None = None
    """What the levels of an image folder are: `class` or `domain/class`. `null` is the task's usual one."""
    columns: Columns = Columns()
    group: Annotated[Name | None, Role.SETTLED] = "auto"
    """A column such as `patient_id`. Images with the same value in it are never split between training and scoring.
    `auto` looks for such columns, and for such ids in the names of folders and files. `null` turns that search off."""
    no_label: Annotated[Literal["auto"] | list[Name], Role.SETTLED] = "auto"
    """The labels and folders that stand for no label, such as `[unknown]`, or `[]` for none. `auto` knows the words
    of labeling tools, and refuses one that could be a class, such as `NA` or `unknown`."""
    skip_unreadable: bool = False
    """Whether to leave out images that cannot be read, and list them in `split.json`. Otherwise they stop the run."""
    pixel_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The values of black and white in images of over 8 bits, such as `[0, 4095]`. `null` uses the depth that the file
    states."""
    labels: Annotated[NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | None, Role.LABELS] = None
    """Keeps this many labels, and hides the rest. `null` keeps all labels. To choose the labeled images yourself, give
    their indices as a list, or as a `.npy` or text file, in whose name `{seed}` stands for the run's seed."""
    labels_pattern: str | None = None
    """What `data.labels` was, if it had `{seed}` in it. Lowland sets it, and a report gives such runs one row."""
    imbalance: Annotated[Annotated[float, Field(ge=1)] | None, Role.LABELS] = None
    """Makes the classes uneven, so that the first has this many times the labels of the last. `data.labels` then counts
    the labels of the first class alone. With `data.labels=null`, that class keeps as many as it can."""
    unlabeled_imbalance: Annotated[PositiveFloat | None, Role.LABELS] = None
    """Like `data.imbalance`, for the images whose labels are hidden. `null` follows `data.imbalance`. 1 makes the
    classes even, and 0.01 reverses an imbalance of 100."""
    unlabeled_largest: Annotated[PositiveInt | None, Role.LABELS] = None
    """Under `data.imbalance`, how many unlabeled images the largest class has. `null` takes as many as possible."""
    split_seed: Annotated[Annotated[int, Field(ge=0, lt=2**32)] | None, Role.SPLIT] = None
    """Seeds the split. `null` follows `seed`."""
    unlabeled: Annotated[Location | Annotated[list[Location], Field(min_length=1)] | None, Role.LOCATION] = None
    """A further source of unlabeled images, or a list of them."""
    teacher: Annotated[Location | None, Role.LOCATION] = None
    """The run whose answers are the labels. `lowland distill` sets it."""
    adapt: Annotated[bool, Role.SOUP] = False
    """Whether the unlabeled images are of a new domain, such as another camera. Parts such as `dann` then align that
    domain with the labeled images. The run does not search those images for junk."""
    unlabeled_ratio: PositiveInt = 7
    """The number of unlabeled images in a step, for each labeled image."""
    val: Annotated[Holdout, Role.LOCATION, Role.SPLIT] = None
    """The validation images, which select the model. Give a source, or a fraction to cut from the training images. No
    fraction is cut if `data.source` has a validation split. These labels do not count toward `data.labels`."""
    test: Annotated[Holdout, Role.LOCATION, Role.SPLIT] = None
    """The test images. Give a source, or a fraction to cut from the training images. No fraction is cut if
    `data.source` has a test split."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cuts the labeled training images into this many folds, and tests on one. `sweep --folds` sets it."""
    fold: NonNegativeInt = 0
    """The fold to test on, counted from 0."""
    image_size: Annotated[ImageSize, Role.SOUP] = 32
    """What images are resized to: the side of a square, or `[H, W]`."""
    resize: Annotated[Literal["auto", "squash", "crop", "pad"], Role.SETTLED, Role.SOUP] = "auto"
    """How an image of another shape gets that size: `squash` distorts it, `crop` keeps its middle, and `pad` adds
    borders. `auto` is `squash`, but on a benchmark it is what the model's weights were trained on."""
    balanced: bool = False
    """Whether labeled batches draw every class equally often, however rare it is."""
    augment: list[str | dict[str, Any]] | None = None
    """An albumentations pipeline to use as the weak view, such as `[HorizontalFlip, {Rotate: {limit: 20}}]`."""
    views: Annotated[Literal["auto", "workers", "device"], Role.COMPUTE] = "auto"
    """Where large images are augmented: by loader `workers`, or on the `device`. Both make the same views. `auto` is
    the device on a GPU, except under `augment`, `strong=torchvision` or an objective with views of its own."""
    flip: Annotated[Literal["auto"] | bool, Role.SETTLED] = "auto"
    """Whether training images are mirrored at random. `auto` mirrors them unless the names or the labeled images show
    that this swaps classes."""
    strong_ops: NonNegativeInt = 2
    """The number of RandAugment operations in a strong view."""
    strong: Literal["fixmatch", "torchvision"] = "fixmatch"
    """Which RandAugment makes the strong views. `fixmatch` draws random magnitudes. `torchvision` has the magnitude 10
    and no cutout, and runs only in loader workers."""
    cutout: bool = True
    """Whether a strong view of the kind `fixmatch` ends with a gray square."""
    strong_labeled: bool = False
    """Whether the labeled images are seen in strong views, in place of weak ones."""

    @property
    def size(self) -> Size:
        return self.image_size if isinstance(self.image_size, int) else (self.image_size[0], self.image_size[1])

    @property
    def words(self) -> dict[str, str]:
        """By the name of each of `classes`, what a text encoder reads."""
        pairs = (each.items() if isinstance(each, dict) else [(each, each)] for each in self.classes or [])
        return {unicodedata.normalize("NFC", name): words for pair in pairs for name, words in pair}

    @property
    def unlabeled_sources(self) -> list[str]:
        return [self.unlabeled] if isinstance(self.unlabeled, str) else self.unlabeled or []

    @property
    def test_domains(self) -> list[str]:
        return []

    @property
    def target_domains(self) -> list[str]:
        """The held-out domains whose images are trained on, without their labels."""
        return []

    def what_is_read(self) -> tuple[Any, ...]:
        """Returns a key that is equal for all settings that give the same table."""
        sources = [place if isinstance(place, str) else None for place in (self.val, self.test)]
        how = self.layout, self.columns, self.group, self.skip_unreadable, repr((self.pixel_range, self.no_label))
        return self.source, self.make, tuple(self.unlabeled_sources), tuple(self.words), *sources, *how

    @field_validator("classes", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        """Turns a mapping or a file into a list. The names go into the recipe, so that a run does not need the file."""
        if isinstance(value, dict):  # a dot in a name has made a section of it
            return [{name: words} if words else name for name, words in flatten(value).items()]
        if not isinstance(value, str):
            return value
        try:
            lines = expanded(value).read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError):
            raise ValueError("must be a list such as [cat,dog], or a text file in UTF-8 that exists") from None
        if len(lines) > MOST_CLASSES:
            raise ValueError(f"may name {MOST_CLASSES:,} classes at most, but its file has {len(lines):,} lines")
        return [line.strip() for line in lines if line.strip()]

    @field_validator("labels", mode="before")
    @classmethod
    def _read_indices(cls, value: Any) -> Any:
        """Reads a file of indices. The indices go into the recipe, so that a run does not depend on the file."""
        if not isinstance(value, str):
            return value
        path = expanded(value)
        if not path.is_file():
            raise ValueError("must be a count, a list of indices, or a file of indices that exists")
        try:
            if path.suffix == ".npy":
                return np.load(path, allow_pickle=False).tolist()
            return [int(word) for word in re.findall(r"[^\s,\[\]]+", path.read_text("utf-8-sig"))]
        except (ValueError, OSError, EOFError):
            raise ValueError("must hold whole numbers only") from None
