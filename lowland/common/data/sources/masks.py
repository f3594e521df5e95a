"""Masks, which outline something in an image, and often give its class away."""

import re
from pathlib import Path

import numpy as np

from lowland.common.data.decoding import open_image
from lowland.common.data.sources.account import Account
from lowland.common.data.sources.listing import walk
from lowland.common.utils.errors import InputError

WORD = (
    r"(?:masks?|msk|segs?|segmentations?(?:class|object)?|segmaps?|gt|ground[-_ ]?truths?|labels?|lbl|annotations?|"
    r"anno|trimaps?|superpixels|roi)"
)
IN_A_FOLDERS_NAME = re.compile(rf"(?:.*[-_ .])?{WORD}(?:[-_ .].*)?")
IN_A_FILES_NAME = re.compile(rf"(.+?)[-_ .]*{WORD}(?:[-_ .]?\d+)?|{WORD}[-_ .]*(.+)")
OPENED_IN_A_FOLDER = 5


def images_in(place: Path) -> list[str]:
    """Returns the paths of a folder's images, without masks. For a file, it returns that one path."""
    if place.is_file():
        return [str(place)]
    if not place.is_dir():
        raise InputError(f"There is no file or folder {place}.")
    leave_out_masks(place, account := Account())
    if paths := [str(folder / name) for folder, names in walk(place, account) for name in names]:
        return paths
    raise InputError(f"There are no images in {place}.")


def leave_out_masks(root: Path, account: Account) -> None:
    """Finds the files that are named as a mask, look like one, and belong to another image."""
    if not account.judges:
        return
    folders = {folder: names for folder, names in walk(root, account) if names}
    named = {folder: _folder_of_masks(folder, root) for folder in folders}
    named = {folder: top for folder, top in named.items() if top and all(map(_is_flat, _some(folder, folders[folder])))}
    keys = {_key(name) for folder, names in folders.items() if folder not in named for name in names}
    for folder, names in folders.items():
        if top := named.get(folder):
            belonging = [name for name in names if _key(name) in keys or _key(_image_of(name) or name) in keys]
            if len(belonging) > len(names) / 2:
                account.masks.setdefault(top.parent, set()).add(top.name)
                account.images -= {str(folder / name) for name in names}
                continue
        for name in names:
            if (image := _image_of(name)) and _key(image) in keys and _is_flat(folder / name):
                account.masks.setdefault(folder, set()).add(name)


def _folder_of_masks(folder: Path, root: Path) -> Path | None:
    """Returns the highest folder on the way from `root` to this one whose name speaks of masks."""
    places = [folder, *folder.parents][: len(folder.parts) - len(root.parts)]
    return next((each for each in reversed(places) if IN_A_FOLDERS_NAME.fullmatch(each.name.lower())), None)


def _some(folder: Path, names: list[str]) -> list[Path]:
    return [folder / name for name in names[:: max(1, len(names) // OPENED_IN_A_FOLDER)]]


def _image_of(name: str) -> str | None:
    """Returns the name of the image that this would be the mask of."""
    match = IN_A_FILES_NAME.fullmatch(name.rpartition(".")[0].lower())
    return match and f"{match[1] or match[2]}.png"


def _key(name: str) -> str:
    """Returns what an image's name has in common with its mask's."""
    return re.sub(r"^(?:image|img)[-_ .]*|[-_ .]*(?:image|img|sat|raw|rgb)$", "", name.rpartition(".")[0].lower())


def _is_flat(path: Path) -> bool:
    """Whether it is made of a few flat shades, but for their edges and a JPEG's noise."""
    try:
        shades = np.asarray(open_image(path, pixel_range=(0, 255)).convert("L"), np.int16)
    except InputError:
        return False
    in_four = np.sort(np.bincount(shades.ravel() // 8))[-4:].sum() / shades.size
    return bool(in_four > 0.85 and (np.diff(shades) == 0).mean() > 0.6) or (np.diff(shades) == 0).mean() > 0.9
