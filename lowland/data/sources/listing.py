"""Lists the image files below a folder, and accounts for the rest: each file is used, or left out for a reason.

Masks are left out too. They outline something in an image, and often give its class away.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from lowland.data.decoding import USUAL_FORMATS, image_formats, image_suffixes, open_image
from lowland.utils.messages import InputError

HIDDEN, LEFTOVER, MASK = "hidden files", "leftovers of systems and drives", "masks"
NO_IMAGE, UNUSED = "files that are no images", "images that no split or table takes"
OTHER_IMAGES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".dcm", ".dicom", ".nii", ".svs", ".ndpi", ".czi"}
OTHER_IMAGES |= {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".nd2", ".exr"}
LEFTOVERS = re.compile(
    r"@eadir|@recycle|@recently-snapshot|@transcode|#recycle|#snapshot|~snapshot|\$recycle\.bin|recycler|found\.\d{3}|"
    r"system volume information|lost\+found|lost\.dir|network trash folder|temporary items|__pycache__|"
    r"picasa originals|_?thumbnails?|_thumbs|_vti_cnf|thumbs\.db|desktop\.ini|albumart(small|_\{.*)\.jpg|"
    r"~\$.*|.*\.lrdata",
    re.IGNORECASE,
)
WORD = (
    r"(?:masks?|msk|segs?|segmentations?(?:class|object)?|segmaps?|gt|ground[-_ ]?truths?|labels?|lbl|annotations?|"
    r"anno|trimaps?|superpixels|roi)"
)
IN_A_FOLDERS_NAME = re.compile(rf"(?:.*[-_ .])?{WORD}(?:[-_ .].*)?")
IN_A_FILES_NAME = re.compile(rf"(.+?)[-_ .]*{WORD}(?:[-_ .]?\d+)?|{WORD}[-_ .]*(.+)")
OPENED_IN_A_FOLDER = 5


@dataclass
class Account:
    strict: bool = True
    """If not, the readers list every image that is there and doubt nothing, as is needed to find a run's images."""
    left_out: dict[Path, str] = field(default_factory=dict)
    """Why each file, or whole folder, is no data."""
    masks: dict[Path, set[str]] = field(default_factory=dict)
    """By folder, the names of the files and folders in it that are masks."""
    tables: set[Path] = field(default_factory=set)
    """Those that were found in folders, and are used."""
    images: set[str] = field(default_factory=set)
    """The image files that were found in folders."""

    def doubt(self, message: str) -> None:
        """Refuses a source that has a second reading with another result. The message says how to choose one."""
        if self.strict:
            raise InputError(message)

    def by_reason(self, used: set[str]) -> dict[str, list[str]]:
        """Returns all that is not among the `used` files."""
        reasons = dict.fromkeys(self.images, UNUSED) | {str(path): reason for path, reason in self.left_out.items()}
        found = defaultdict(list)
        for path in sorted(reasons.keys() - used - set(map(str, self.tables))):
            found[reasons[path]].append(path)
        return found


def walk(folder: Path, account: Account, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder with its image files, in order. It follows links, but not in circles."""
    if (real := folder.resolve()) in above:
        account.left_out[folder] = "links to a folder above them"
        return
    subfolders, files = listing(folder, account)
    is_image = {name: _is_named_as_image(name) or _starts_as_image(folder / name) for name in files}
    images = [name for name in files if is_image[name]]
    account.images.update(f"{folder}{os.sep}{name}" for name in images)
    if others := [folder / name for name in files if not is_image[name]]:
        _account_for(others, {Path(name).stem for name in images}, account)
    yield folder, images
    for name in subfolders:
        yield from walk(folder / name, account, (*above, real))


def listing(folder: Path, account: Account) -> tuple[list[str], list[str]]:
    """Returns the names of the subfolders and of the files, without masks and what systems and drives leave behind."""
    try:
        with os.scandir(folder) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    masks = account.masks.get(folder, ())
    subfolders, files = list[str](), list[str]()
    for name, is_folder in found:
        if name.startswith(".") or name == "__MACOSX":
            account.left_out[folder / name] = HIDDEN
        elif account.strict and LEFTOVERS.fullmatch(name):
            account.left_out[folder / name] = LEFTOVER
        elif name in masks:
            account.left_out[folder / name] = MASK
        else:
            (subfolders if is_folder else files).append(name)
    return subfolders, files


def _account_for(files: list[Path], stems_of_images: set[str], account: Account) -> None:
    for path in files:
        if not path.exists():
            account.doubt(f"{path} is a link that leads nowhere. Mount what it points to, or remove it.")
        if path.suffix.lower() in OTHER_IMAGES and path.stem not in stems_of_images:
            account.doubt(f"{path} is an image that cannot be read. Convert such files to PNG, or move them away.")
        account.left_out.setdefault(path, NO_IMAGE)


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def _is_named_as_image(name: str) -> bool:
    return _suffix(name) in image_suffixes()


def _says_nothing(suffix: str) -> bool:
    """Whether a suffix leaves the kind of file open, as `.001` and `.jpg?w=800` do, and `.bak` or `.jpg~` do not."""
    return not (suffix[1:].isalpha() or suffix.endswith("~") or suffix in OTHER_IMAGES)


def _starts_as_image(path: Path) -> bool:
    """Whether a file whose name says nothing starts with the signature of a usual format."""
    if not (_says_nothing(_suffix(path.name)) and path.is_file()):  # a pipe would block
        return False
    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError:
        return False
    accepts = (Image.OPEN[name][1] for name in image_formats() if name in USUAL_FORMATS)
    is_text = start.isascii() and b"\0" not in start  # which may well start with BMP's or PPM's two letters
    return not is_text and any(accept and accept(start) is True for accept in accepts)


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
    if not account.strict:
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
