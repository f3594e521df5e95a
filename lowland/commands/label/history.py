"""Every change to a manifest, in a file beside it. That tells an edit from an old copy, and knows each photo."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from lowland.data.decoding import decode
from lowland.data.images import content_hash

THUMBNAIL, FARTHEST, MOST_RIVALS = 12, 0.05, 50


class Decision(NamedTuple):
    label: str
    """Empty for an image that was skipped."""
    picked: str


class Photo(NamedTuple):
    hash: int
    thumbnail: str
    """Its gray bytes, in hexadecimal."""

    @classmethod
    def at(cls, path: str) -> Self | None:
        try:
            content = Path(path).read_bytes()
            image = decode(content, pixel_range=None, at_least=THUMBNAIL, in_srgb=False)
        except Exception:  # a decoder may raise anything at a damaged file
            return None
        return cls(content_hash(content), image.convert("L").resize((THUMBNAIL, THUMBNAIL)).tobytes().hex())

    def is_like(self, old: "Photo", known: Iterable["Photo"]) -> bool:
        """Whether it is the `old` picture, though it may have been turned, retouched or saved again.

        Photos from a fixed camera are all alike, so it must be far nearer to that one than the other `known` ones are.
        """
        rivals = (each for each in islice(known, MOST_RIVALS) if each.thumbnail != old.thumbnail)
        nearest = min(map(old.distance_from, rivals), default=1)
        return self.thumbnail == old.thumbnail or self.distance_from(old) < min(FARTHEST, nearest / 10)

    def distance_from(self, other: "Photo") -> float:
        """Returns one less the thumbnails' correlation, at the best of four turns."""
        own, theirs = (
            np.frombuffer(bytes.fromhex(each.thumbnail), np.uint8).reshape(THUMBNAIL, -1) for each in (self, other)
        )
        turned = np.stack([np.rot90(theirs, turn).ravel() for turn in range(4)])
        with np.errstate(invalid="ignore"):  # a blank image correlates with none
            return 1 - float(np.nan_to_num(np.corrcoef(own.ravel(), turned)[0, 1:]).max())


Decisions = dict[str, Decision]
Changes = dict[str, Decision | None]
"""By path. None takes a decision back."""


def changes_between(old: Decisions, new: Decisions) -> Changes:
    return {path: new.get(path) for path in old | new if old.get(path) != new.get(path)}


def with_changes(decisions: Decisions, changes: Changes) -> Decisions:
    """Returns a new dict, in which the changed decisions come last."""
    kept = {path: each for path, each in decisions.items() if path not in changes}
    return kept | {path: each for path, each in changes.items() if each}


class History:
    def __init__(self, manifest: Path) -> None:
        self.file, self.folder = manifest.with_suffix(".history.jsonl"), manifest.parent
        self.changes, self.photos = list[Changes](), dict[str, Photo]()
        self._is_new = not manifest.exists()  # a user who deletes the manifest starts afresh
        for line in self.file.read_bytes().splitlines() if self.file.exists() and not self._is_new else []:
            with suppress(ValueError):  # a line that a crash cut short
                changes, photos = json.loads(line)
                self.changes.append({self._read(path): each and Decision(*each) for path, each in changes.items()})
                self.photos |= {self._read(path): Photo(*each) for path, each in photos.items()}

    def add(self, changes: Changes, photos: Mapping[str, Photo]) -> None:
        if not (changes or photos):
            return
        line = [{path.removeprefix(f"{self.folder}{os.sep}"): own[path] for path in own} for own in (changes, photos)]
        with self.file.open("w" if self._is_new else "a") as file:
            file.write(f"\n{json.dumps(line)}")
        self._is_new = False
        self.changes.append(changes)
        self.photos |= photos

    def after(self, count: int | None = None) -> Decisions:
        """Returns the decisions after the first `count` changes, or after all."""
        latest = {path: each for changes in self.changes[:count] for path, each in changes.items()}
        return {path: each for path, each in latest.items() if each}

    def version_behind(self, edited: Decisions) -> Decisions:
        """Returns the version that was edited, which is the latest of those that differ from `edited` least."""
        labels, differences = dict[str, str | None](), [len(edited)]
        for changes in self.changes:
            differences.append(differences[-1])
            for path, each in changes.items():
                wanted, label = edited[path].label if path in edited else None, each.label if each else None
                differences[-1] += (label != wanted) - (labels.get(path) != wanted)
                labels[path] = label
        return self.after(len(differences) - 1 - differences[::-1].index(min(differences)))

    def _read(self, path: str) -> str:
        return str(self.folder / path)
