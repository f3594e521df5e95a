"""Folders of image files, whose names are the classes and the domains."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from lowland.common.data.decoding import SUFFIXES
from lowland.common.data.images import Files
from lowland.common.data.sources.base import SPLIT_ALIASES, Categories, Source, SourceSplit
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some

Layout = Literal["class", "domain/class"]
OTHER_IMAGES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".dcm"}


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its image files, in order. It follows links, but not in circles."""
    real = folder.resolve()
    if real in above:
        return
    subfolders, files = _listing(folder)
    suffixes = {name: name[name.rfind(".") :].lower() for name in files}
    if unread := [name for name in files if suffixes[name] in OTHER_IMAGES]:
        warn(f"Leaving out {some(unread, 2)} in {folder}: convert such images to JPEG or PNG.")
    yield folder, [name for name in files if suffixes[name] in SUFFIXES]
    for name in subfolders:
        yield from walk(folder / name, (*above, real))


def from_folders(root: Path, layout: Layout, certain: bool, labeled: bool) -> Source:
    """`certain` says that the user named the layout. Unless `labeled`, images may lie at any depth."""
    subfolders, _ = _listing(root)
    splits = {name: SPLIT_ALIASES[name.lower()] for name in subfolders if name.lower() in SPLIT_ALIASES}
    train = next((name for name, split in splits.items() if split == "train"), None)
    others = [
        name for name in subfolders if splits and name not in splits and any(files for _, files in walk(root / name))
    ]
    # Beside boat, bus and car, `train` is a class, and then it holds images of its own.
    is_a_class = train and others and len(splits) == 1 and next(walk(root / train))[1]
    if not splits or is_a_class or (certain and (others or not train)):
        return {"train": _source_split(root, layout, certain, labeled)}
    if others or not train or len(set(splits.values())) < len(splits):
        raise InputError(
            f"It is unclear what the folders in {root} are: {some(subfolders, 8)}. Splits must be train and at "
            "most one each of val, test and unlabeled, so move the others away or name the training folder itself. "
            f"If none of them is a split, set data.layout={layout}."
        )
    return {
        split: _source_split(root / name, layout, certain, labeled and split != "unlabeled")
        for name, split in splits.items()
    }


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the subfolders and of the files, without what operating systems leave behind."""
    try:
        with os.scandir(folder) as entries:
            kept = sorted((e.name, e.is_dir()) for e in entries if not e.name.startswith(".") and e.name != "__MACOSX")
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return [name for name, is_folder in kept if is_folder], [name for name, is_folder in kept if not is_folder]


def _source_split(root: Path, layout: Layout, certain: bool, labeled: bool) -> SourceSplit:
    found = [(folder.relative_to(root).parts, folder, files) for folder, files in walk(root)]
    places = [place for place, _, files in found for _ in files]
    paths = [f"{folder}{os.sep}{name}" for _, folder, files in found for name in files]
    if not paths:
        raise InputError(f"There are no images in {root}. Check the path.")
    depth = len(layout.split("/"))
    domains = Categories.named([place[0] if place else "" for place in places]) if depth == 2 else None
    if not labeled:
        return SourceSplit(Files(paths), Categories.unknown(len(paths)), domains)

    if loose := [path for path, place in zip(paths, places, strict=True) if len(place) < depth]:
        other_fix = (
            "If there are no domains, set data.layout=class."
            if domains
            else "Images without labels go in data.unlabeled, or to `lowland predict`."
        )
        raise InputError(f"Labeled images belong in {root}/{layout.upper()}/, unlike {some(loose, 2)}. {other_fix}")
    if not certain and min(map(len, places)) > depth:
        raise InputError(
            f"Every image in {root} is deeper than {layout}/image, as {paths[0]} is, so the classes are unclear. Name "
            "the right folder, or say which levels count with data.layout=class or data.layout=domain/class."
        )
    if not certain and (deep := next((place for place in places if len(place) > depth), None)):
        warn(
            f"Subfolders such as {root.joinpath(*deep)} count as part of the class '{deep[depth - 1]}'. If they are "
            f"the classes, name the folder above them. If not, data.layout={layout} ends this warning."
        )
    class_folders = [place[-1] for place, _, _ in found if len(place) == depth]
    return SourceSplit(Files(paths), Categories.named([place[depth - 1] for place in places], class_folders), domains)
