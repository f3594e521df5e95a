"""Folders of image files, whose names are the classes, the domains and the splits."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from lowland.common.data.images import Files
from lowland.common.data.sources.aliases import IMAGE_FOLDERS, LABEL_FILES, PLAIN_SPLITS, split_named, tidy
from lowland.common.data.sources.base import Categories, Source, SourceSplit
from lowland.common.data.sources.columns import Reading
from lowland.common.data.sources.listing import listing, walk
from lowland.common.data.sources.manifest import from_manifest
from lowland.common.data.sources.marks import names_its_kind, origins_in_folders
from lowland.common.data.sources.masks import leave_out_masks
from lowland.common.data.sources.sheets import SUFFIXES
from lowland.common.data.sources.unused import require_agreeing_tables, require_unpacked
from lowland.common.data.table import OTHER
from lowland.common.utils.console import note
from lowland.common.utils.errors import InputError, some

Layout = Literal["class", "domain/class"]


class Folder(NamedTuple):
    place: tuple[str, ...]
    """The levels above it that say something."""
    path: Path
    files: list[str]


class FolderReader(NamedTuple):
    layout: Layout
    certain: bool
    """Whether the user named the layout."""
    trusts_folders: bool
    """Whether the folders count, whatever a table among them says."""
    reading: Reading

    def read(self, root: Path) -> Source:
        leave_out_masks(root, self.reading.account)
        require_unpacked(root, self.reading.account)
        source = self._read_splits(root)
        if self.reading.labeled and self.reading.account.judges and not self.trusts_folders:
            otherwise = "move the table away" if self.certain else f"set data.layout={self.layout}"
            require_agreeing_tables(root, source, self.reading, otherwise)
        return source

    def _read_splits(self, root: Path) -> Source:
        if not (splits := self._splits_in(root)):
            return self._read_split(root, "train")
        source: Source = {}
        for name, split in splits.items():
            reader = self._replace(reading=replace(self.reading, labeled=self.reading.labeled and split != "unlabeled"))
            found = reader._read_split(root / name, split)
            if len(found) > 1 and (split != "train" or (found.keys() - {"train"}) & set(splits.values())):
                raise InputError(f"{root / name} is a split, and has splits of its own. Name one of the two levels.")
            source |= found if len(found) > 1 else dict(zip([split], found.values(), strict=False))
        return source

    def _splits_in(self, root: Path) -> dict[str, str]:
        subfolders, _ = listing(root, self.reading.account)
        splits = {name: split for name in subfolders if (split := split_named(name))}
        train = next((name for name, split in splits.items() if split == "train"), None)
        if not train:  # a class may well be named `dev`
            splits = {name: split for name, split in splits.items() if name.lower() in PLAIN_SPLITS}
        others = [name for name in subfolders if splits and name not in splits and self._images_below(root / name)]
        # Beside boat, bus and car, `train` is a class, and then it holds images of its own.
        is_a_class = train and others and len(splits) == 1 and next(walk(root / train, self.reading.account))[1]
        has_no_label = others and set(splits.values()) == {"unlabeled"}  # a folder like a class's
        if not splits or is_a_class or has_no_label or (self.certain and (others or not train)):
            return {}
        if others or not train or len(set(splits.values())) < len(splits):
            raise InputError(
                f"It is unclear what the folders in {root} are: {some(subfolders, 8)}. Splits must be train and at "
                "most one each of val, test and unlabeled, so move the others away or name the training folder itself. "
                f"If none of them is a split, set data.layout={self.layout}."
            )
        return splits

    def _images_below(self, folder: Path) -> bool:
        return any(files for _, files in walk(folder, self.reading.account))

    def _read_split(self, root: Path, split: str) -> Source:
        reading = self.reading
        folders = [Folder(path.relative_to(root).parts, path, files) for path, files in walk(root, reading.account)]
        if not any(folder.files for folder in folders):
            raise InputError(f"There are no images in {root}. Check the path.")
        folders = _without_idle_levels(folders, root)
        flat = not any(folder.place for folder in folders if folder.files)
        if reading.labeled and flat and (described := self._described(root)):
            return described
        if reading.labeled and flat and split != "train":
            note(f"Leaving out {root}, whose images have no labels. To train on them, name it in data.unlabeled.")
            return {}
        by_split = _by_inner_split(folders, self.layout.count("/") + 1, root) or {split: folders}
        return {name: self._source_split(root, members) for name, members in by_split.items()}

    def _described(self, root: Path) -> Source:
        """Reads the one table of labels beside images that lie in no class folders."""
        tables = [root / name for name in listing(root, self.reading.account)[1] if name.lower().endswith(SUFFIXES)]
        if len(tables := [path for path in tables if LABEL_FILES.search(path.stem.lower())]) != 1:
            return {}
        source = from_manifest(tables[0], self.reading)
        if not any(each.labels.used() for each in source.values()):
            return {}
        self.reading.account.tables.add(tables[0])
        return source

    def _source_split(self, root: Path, folders: list[Folder]) -> SourceSplit:
        places = [folder.place for folder in folders for _ in folder.files]
        paths = [f"{folder.path}{os.sep}{name}" for folder in folders for name in folder.files]
        layout, depth, images = self.layout, self.layout.count("/") + 1, Files(paths, self.reading.pixel_range)
        domains = Categories.named([place[0] if place else "" for place in places]) if depth == 2 else None
        if not self.reading.labeled or self._is_heap(root, places, depth):
            return SourceSplit(images, Categories.unknown(len(paths)), domains)
        below = [place[depth] if place[depth:] else "" for place in places]
        has_origins = self.reading.group == "auto" and origins_in_folders(below)
        groups = {"subfolder": Categories.named(below)} if has_origins else {}

        loose = [path for path, place in zip(paths, places, strict=True) if len(place) < depth]
        if loose and not self.reading.classes:
            other_fix = (
                "If there are no domains, set data.layout=class."
                if domains
                else "If a table has their labels, name that. If none has a label, list the classes in data.classes. "
                "Others go in data.unlabeled, or to `lowland predict`."
            )
            raise InputError(f"Labeled images belong in {root}/{layout.upper()}/, unlike {some(loose, 2)}. {other_fix}")
        if not self.certain and any(below) and not (groups and names_its_kind(below)):
            self._doubt_subfolders(root, [each for each in folders if each.files], depth)
        classes = [folder.place[-1] for folder in folders if len(folder.place) == depth]
        labels = Categories.named([place[depth - 1] if place[depth - 1 :] else "" for place in places], classes)
        return SourceSplit(images, labels, domains, groups=groups)

    def _is_heap(self, root: Path, places: list[tuple[str, ...]], depth: int) -> bool:
        """Whether the user has named the classes, and no folder has the name of one."""
        folders = Categories.named([place[depth - 1] for place in places if place[depth - 1 :]]).names
        if not self.reading.classes or set(map(tidy, folders)) & set(map(tidy, [*self.reading.classes, OTHER])):
            return False
        if folders:
            note(f"No folder in {root}, such as '{folders[0]}', is named as a class is. So its images have no labels.")
        return True

    def _doubt_subfolders(self, root: Path, folders: list[Folder], depth: int) -> None:
        deep = [each for each in folders if each.place[depth:]]
        if len(deep) == len(folders):
            raise InputError(
                f"Every image in {root} is deeper than {self.layout}/image, as those in {deep[0].path} are, so the "
                "classes are unclear. Name the right folder, or set data.layout=class or data.layout=domain/class."
            )
        places = {each.place for each in folders}
        if repeated := next((each for each in deep if each.place[1:] in places), None):
            self.reading.account.doubt(
                f"{root / repeated.place[0]} has the same folders again as {root}, and may be a copy. Remove one of "
                "the two, or name the inner one."
            )
        self.reading.account.doubt(
            f"{deep[0].path} lies within the class '{deep[0].place[depth - 1]}'. If its images are of that class, set "
            f"data.layout={self.layout}. If not, move it away."
        )


def _without_idle_levels(folders: list[Folder], root: Path) -> list[Folder]:
    """Drops a level that all images lie below, such as `images`, or the second `train` that unzipping makes."""
    places = [folder.place for folder in folders if folder.files]
    for level in reversed(range(min(map(len, places)))):
        names = {place[level] for place in places}
        if len(names) == 1 and tidy(name := names.pop()) in (*IMAGE_FOLDERS, tidy(root.name)):
            kept = (each for each in folders if each.place[level : level + 1] in ((), (name,)))
            folders = [each._replace(place=each.place[:level] + each.place[level + 1 :]) for each in kept]
    return folders


def _by_inner_split(folders: list[Folder], depth: int, root: Path) -> dict[str, list[Folder]]:
    """Sorts the folders by a level of splits, as in DOMAIN/train/CLASS or CLASS/train, if there is one."""
    for level in range(1, depth + 1):
        names = {each.place[level] for each in folders if each.files and each.place[level:]}
        splits = {name: split_named(name) for name in sorted(names)}
        if "train" not in splits.values() or len(set(splits.values()) - {None}) < 2:
            continue
        if not all(splits.values()) or any(each.files and not each.place[level:] for each in folders):
            raise InputError(
                f"The folders in {root} have splits such as train and test beside other things: {some(splits, 8)}. "
                "Move the others away, or list the images in a manifest."
            )
        by_split = defaultdict(list)
        for each in folders:
            if each.place[level:] and (split := splits.get(each.place[level])):
                by_split[split].append(each._replace(place=each.place[:level] + each.place[level + 1 :]))
        return by_split
    return {}
