"""The image files below a folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from lowland.common.data.decoding import USUAL_FORMATS, image_formats, image_suffixes
from lowland.common.data.sources.account import HIDDEN, LEFTOVER, MASK, NO_IMAGE, Account
from lowland.common.utils.errors import InputError

OTHER_IMAGES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".dcm", ".dicom", ".nii", ".svs", ".ndpi", ".czi"}
OTHER_IMAGES |= {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".nd2", ".exr"}
LEFTOVERS = re.compile(
    r"@eadir|@recycle|@recently-snapshot|@transcode|#recycle|#snapshot|~snapshot|\$recycle\.bin|recycler|found\.\d{3}|"
    r"system volume information|lost\+found|lost\.dir|network trash folder|temporary items|__pycache__|"
    r"picasa originals|_?thumbnails?|_thumbs|_vti_cnf|thumbs\.db|desktop\.ini|albumart(small|_\{.*)\.jpg|"
    r"~\$.*|.*\.lrdata",
    re.IGNORECASE,
)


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
        elif account.judges and LEFTOVERS.fullmatch(name):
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
