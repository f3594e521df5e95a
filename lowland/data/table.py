"""All of a run's images in one numbered table, whichever sources they come from."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lowland.data.decoding import PixelRange
from lowland.data.images import UNKNOWN, Images, Joined, Pixels, Rows
from lowland.utils.messages import InputError, counted, some

SPLITS = ("train", "val", "test", "unlabeled")
OTHER = "other"
"""The label of an image that is of none of the classes."""


def other_in(names: list[str]) -> int | None:
    """Returns the number of the class `other`, if there is one."""
    return next((number for number, name in enumerate(names) if name.casefold() == OTHER), None)


@dataclass(frozen=True)
class ImageTable:
    """A row for each image. The training images come first, so their rows are the indices that other suites use."""

    name: str
    images: Images
    hashes: Rows
    """Of each image's content, by which caches and stored runs know it."""
    likeness: Rows
    """Equal for the copies of an image."""
    splits: Rows
    """The split that its source puts each image in, as an index into SPLITS."""
    labels: Rows
    classes: list[str]
    domains: Rows
    domain_names: list[str]
    groups: Rows
    """By the column that `data.group` names or finds first, or UNKNOWN."""
    group_names: list[str]
    marks: list[tuple[str, ...]]
    """All that the data says of each image's origin, such as `patient_id=7`."""
    origins: Rows
    """Equal for the images that must stay on one side of every score."""
    thumbnails: Pixels
    """They are not stored, since a run must not give its images away."""
    channels: int
    pixel_range: PixelRange
    faults: dict[int, str]
    """Why each unreadable image is so. It keeps its row, but gets no role."""
    is_benchmark: bool = False
    """Whether the table keeps a published split."""
    suggested: bool = False
    """Whether a model picked the training images, as in `lowland suggest`."""
    at_random: Rows = field(default_factory=lambda: np.zeros(0, np.int64))
    """Where a model picked training images, the rows of the training images that it did not pick."""
    taught: NDArray[np.float16] | None = None
    """For a student, the teacher's probabilities [N, C]. A row that the teacher did not answer is all 0."""
    seen: Rows = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows that the run's first weights have been trained on, which no cut and no fold may hold out."""

    def rows(self, *splits: str) -> Rows:
        """Returns the readable images of these splits."""
        return self.readable(np.flatnonzero(np.isin(self.splits, [SPLITS.index(split) for split in splits])))

    def readable(self, rows: Rows) -> Rows:
        return rows[~np.isin(rows, list(self.faults))]

    def are_suggested(self, rows: Rows) -> bool:
        """Whether a model picked any of these rows. Its picks are easier or harder than most, and so no fair sample."""
        picked = rows[~np.isin(rows, self.at_random)]
        return self.suggested and bool((self.splits[picked] == SPLITS.index("train")).any())

    @property
    def compared(self) -> Rows:
        """The rows on which a student is compared with its teacher. They have an answer, but no label and no role."""
        if self.taught is None:
            return np.zeros(0, np.int64)
        return np.flatnonzero(self.taught.any(1) & (self.labels == UNKNOWN))

    def subset(self, rows: Rows) -> Self:
        """Returns the table of these readable rows alone, numbered anew."""
        names = "hashes", "likeness", "splits", "labels", "domains", "groups", "thumbnails"
        return replace(
            self,
            **{name: getattr(self, name)[rows] for name in names},
            images=Joined([self.images], rows),
            marks=[self.marks[row] for row in rows],
            origins=np.unique(self.origins[rows], return_inverse=True)[1],
            faults={},
            at_random=np.flatnonzero(np.isin(rows, self.at_random)),
            taught=None if self.taught is None else self.taught[rows],
            seen=np.flatnonzero(np.isin(rows, self.seen)),
        )

    def by_domain(self, rows: Rows) -> dict[str, Rows]:
        """Sorts rows by the name of their domain, which is empty for those that have none."""
        domains, names = self.domains[rows], [*self.domain_names, ""]
        return {names[index]: rows[domains == index] for index in np.unique(domains)}

    def name_of(self, row: int) -> str:
        return self.images.name(row) or f"row {row}"

    @contextmanager
    def naming_faults(self, row: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a user's transform may raise anything
            raise InputError(
                f"Cannot make a view of {self.name_of(row)}: {str(error).strip():.300}. "
                "Check that the file is still there, and that any data.augment suits it."
            ) from error

    def unreadable(self) -> list[str]:
        return [f"{self.name_of(row)} ({fault})" for row, fault in sorted(self.faults.items())]

    def changes_since(self, old: Self) -> str:
        """Says in words how it differs from an earlier table."""
        changes = []
        for verb, first, second in (("added", self, old), ("gone", old, self)):
            if images := (Counter(first.hashes.tolist()) - Counter(second.hashes.tolist())).total():
                changes.append(f"{counted(images, 'image')} {verb}")
            changes += [f"the class '{name}' {verb}" for name in first.classes if name not in (*second.classes, OTHER)]
        return some(changes) or "the same images have other labels, domains, groups or places"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every image, label, domain and stated origin, but of no path."""
        was_found = self.classes[-1:] == [OTHER] and len(self.classes) - 1 not in self.labels  # by the run, in its pool
        classes = self.classes[:-1] if was_found else self.classes
        digest = hashlib.sha256(json.dumps([classes, self.domain_names]).encode())
        splits = self.splits.copy()
        splits[list(self.faults)] = UNKNOWN
        for column in (self.hashes, splits, self.labels, self.domains):
            digest.update(column.astype("<i8").tobytes())
        if (self.groups != UNKNOWN).any():
            digest.update(self.groups.astype("<i8").tobytes())
        if any(len(own) > (group != UNKNOWN) for own, group in zip(self.marks, self.groups, strict=True)):
            digest.update(json.dumps(self.marks).encode())  # they say more than the groups do
        if len(self.at_random):
            digest.update(self.at_random.astype("<i8").tobytes())
        if self.taught is not None:
            digest.update(self.taught.astype("<f2").tobytes())
        return digest.hexdigest()[:16]
