"""What every reader hands back."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from lowland.data.images import UNKNOWN, Images, Rows
from lowland.utils.messages import InputError


@dataclass(frozen=True)
class Categories:
    """A class or a domain for each image, as an index into `names`, or UNKNOWN."""

    indices: Rows
    names: list[str] = field(default_factory=list)

    @classmethod
    def unknown(cls, count: int) -> Self:
        return cls(np.full(count, UNKNOWN))

    @classmethod
    def named(cls, values: Sequence[str], unused: Sequence[str] = ()) -> Self:
        """From each image's name, or "". An accent is the same whichever way a file system spells it."""
        spelled = {value: unicodedata.normalize("NFC", value) for value in {*values, *unused} if value}
        names = sorted(set(spelled.values()))
        if garbled := [name for name in names if any(unicodedata.category(letter) == "Cs" for letter in name)]:
            raise InputError(f"The name {garbled[0]!a} is not in UTF-8, as can happen after unzipping. Rename it.")
        numbers = {name: number for number, name in enumerate(names)}
        return cls(np.array([numbers[spelled[value]] if value else UNKNOWN for value in values], np.int64), names)

    def used(self) -> list[str]:
        return [self.names[index] for index in np.unique(self.indices) if index != UNKNOWN]

    def texts(self) -> list[str]:
        """Returns each image's name, which is empty where it has none."""
        names = [*self.names, ""]
        return [names[index] for index in self.indices.tolist()]

    def numbered_as(self, names: list[str]) -> Rows:
        numbers = {name: number for number, name in enumerate(names)}
        return np.array([*(numbers.get(name, UNKNOWN) for name in self.names), UNKNOWN])[self.indices]


@dataclass(frozen=True)
class SourceSplit:
    """One split of a source, such as its test images."""

    images: Images
    labels: Categories
    domains: Categories | None = None
    gray: bool = False
    groups: dict[str, Categories] = field(default_factory=dict)
    """The origins by each column, or level of folders, that `data.group` names or finds."""
    suggested: bool = False
    """Whether a model picked some of the images."""
    at_random: Sequence[int] = ()
    """The places of the images that no model picked."""


Source = dict[str, SourceSplit]
"""By split: train, val, test and unlabeled."""
