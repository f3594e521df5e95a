"""The `data` section of a recipe."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from lowland.common.data.preprocessing import Size
from lowland.common.data.sources.columns import Columns
from lowland.common.data.sources.digits import BUILT_IN
from lowland.common.data.sources.folders import Layout
from lowland.common.settings import Fraction, Name, Role, Settings
from lowland.common.utils.passed import PYTHON
from lowland.common.utils.sections import flatten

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
    """A known name wins over a folder of that name, which `./name` reaches."""
    return not (location in BUILT_IN or location in ON_THE_HUB or location.startswith(("hf:", PYTHON)))


def absolute(location: str) -> str:
    """A location that means the same from any working directory."""
    return str(Path(location).expanduser().resolve()) if is_path(location) else location


Location = Annotated[Name, AfterValidator(absolute)]
# Not a `Name`: here a number is a fraction, and one out of range must not pass for a folder.
Holdout = Fraction | Annotated[str, AfterValidator(absolute)] | None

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
    """A known name, a folder, a manifest file, or `hf:OWNER/NAME`."""
    classes: list[Name | NameWithWords] | None = None
    """The classes' names, as a list or as a text file with one on each line. Or `{NAME: WORDS}`, with the words by
    which a text encoder knows each. `source` then needs no labels. `null` takes the names from its labels."""
    make: Literal["RotatedMNIST", "ColoredMNIST"] | None = None
    """One of DomainBed's two sets, `RotatedMNIST` or `ColoredMNIST`, to make from the MNIST in `source`."""
    layout: Layout | None = None
    """What the levels of an image folder are: `class` or `domain/class`. `null` is the task's usual one."""
    columns: Columns = Columns()
    group: Annotated[Name | None, Role.SETTLED] = "auto"
    """A column, such as `patient_id`, whose values each stay within one role or fold. `auto` finds such columns, and
    such names of folders and files. `null` turns that search off."""
    no_label: Annotated[Literal["auto"] | list[Name], Role.SETTLED] = "auto"
    """The labels and folders that stand for no label, such as `[unknown]`, or `[]` for none. `auto` knows the words
    of labeling tools, and refuses one that could be a class, such as `NA` or `unknown`."""
    skip_unreadable: bool = False
    """Whether to leave out images that cannot be read, and list them in `split.json`. Otherwise they stop the run."""
    pixel_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The values of black and white in images of over 8 bits, such as `[0, 4095]`. `null` is what the file says."""
    labels: Annotated[NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | None, Role.LABELS] = None
    """Keep this many labels and hide the rest. `null` keeps all. Or the training images to label, as a list of
    indices, or a `.npy` or text file of them."""
    imbalance: Annotated[Annotated[float, Field(ge=1)] | None, Role.LABELS] = None
    """Cuts a long tail, in which the first class has this many times the labels of the last. `labels` is then the
    count of the first class, and `null` as many as there can be."""
    unlabeled_imbalance: Annotated[PositiveFloat | None, Role.LABELS] = None
    """The long tail of the images whose labels are hidden. `null` follows `imbalance`, 1 is uniform, and 0.01 is the
    tail of 100 reversed."""
    unlabeled_largest: Annotated[PositiveInt | None, Role.LABELS] = None
    """How many images with hidden labels the largest class has. `null` is as many as there can be."""
    split_seed: Annotated[Annotated[int, Field(ge=0, lt=2**32)] | None, Role.SPLIT] = None
    """Seeds the split. `null` follows `seed`."""
    unlabeled: Annotated[Location | Annotated[list[Location], Field(min_length=1)] | None, Role.LOCATION] = None
    """A further source of unlabeled images, or a list of them."""
    teacher: Annotated[Location | None, Role.LOCATION] = None
    """The run whose answers are the labels. `lowland distill` sets it."""
    adapt: Annotated[bool, Role.SOUP] = False
    """Whether the unlabeled images are of a new domain, such as another camera. Parts such as `dann` then align it with
    the labeled images, and none of them counts as `other` for its looks."""
    unlabeled_ratio: PositiveInt = 7
    """Unlabeled images a step, for each labeled one."""
    val: Annotated[Holdout, Role.LOCATION, Role.SPLIT] = None
    """A source, or a fraction cut from the training images where the source has no validation split. It selects the
    model, and is not counted in `labels`."""
    test: Annotated[Holdout, Role.LOCATION, Role.SPLIT] = None
    """A source, or a fraction cut from the training images where the source has no test split."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cuts the labeled training images into this many folds, and tests on one. `sweep --folds` sets it."""
    fold: NonNegativeInt = 0
    """The fold to test on, counted from 0."""
    image_size: Annotated[ImageSize, Role.SOUP] = 32
    """What images are resized to: the side of a square, or `[H, W]`."""
    resize: Annotated[Literal["auto", "squash", "crop", "pad"], Role.SETTLED, Role.SOUP] = "auto"
    """How an image of another shape gets that size: `squash` distorts it, `crop` keeps its middle, and `pad` adds
    borders. `auto` is what the model's weights were trained on, or `squash` where that is unknown."""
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
    """RandAugment operations in a strong view."""
    strong: Literal["fixmatch", "torchvision"] = "fixmatch"
    """Whose RandAugment: `fixmatch` has random magnitudes and then a cutout, and `torchvision` the magnitude 10 and no
    cutout. Only workers make the second."""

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
        """Gives them one form. A file's names go into the recipe, so that a run does not depend on the file."""
        if isinstance(value, dict):  # a dot in a name has made a section of it
            return [{name: words} if words else name for name, words in flatten(value).items()]
        if not isinstance(value, str):
            return value
        try:
            lines = Path(value).expanduser().read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError):
            raise ValueError("must be a list such as [cat,dog], or a text file in UTF-8 that exists") from None
        return [line.strip() for line in lines if line.strip()]

    @field_validator("labels", mode="before")
    @classmethod
    def _read_indices(cls, value: Any) -> Any:
        """The indices go into the recipe, so that a run does not depend on their file."""
        if not isinstance(value, str):
            return value
        path = Path(value).expanduser()
        if not path.is_file():
            raise ValueError("must be a count, a list of indices, or a file of indices that exists")
        try:
            if path.suffix == ".npy":
                return np.load(path, allow_pickle=False).tolist()
            return [int(word) for word in re.findall(r"[^\s,\[\]]+", path.read_text("utf-8-sig"))]
        except (ValueError, OSError, EOFError):
            raise ValueError("must hold whole numbers only") from None
