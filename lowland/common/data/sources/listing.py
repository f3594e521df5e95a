"""The image files below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from lowland.common.data.decoding import USUAL_FORMATS, image_formats, image_suffixes
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some

OTHER_IMAGES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".svs"}


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its image files, in order. It follows links, but not in circles."""
    real = folder.resolve()
    if real in above:
        return
    subfolders, files = listing(folder)
    suffixes = {name: name[name.rfind(".") :].lower() if "." in name else "" for name in files}
    unreadable = OTHER_IMAGES - image_suffixes()
    if unread := [name for name in files if suffixes[name] in unreadable]:
        warn(f"Leaving out {some(unread, 2)} in {folder}: convert such images to JPEG or PNG.")
    unnamed = {name for name in files if _says_nothing(suffixes[name]) and _is_image(folder / name)}
    yield folder, [name for name in files if suffixes[name] in image_suffixes() or name in unnamed]
    for name in subfolders:
        yield from walk(folder / name, (*above, real))


def listing(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the subfolders and of the files, without what operating systems leave behind."""
    try:
        with os.scandir(folder) as entries:
            kept = sorted((e.name, e.is_dir()) for e in entries if not e.name.startswith(".") and e.name != "__MACOSX")
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return [name for name, is_folder in kept if is_folder], [name for name, is_folder in kept if not is_folder]


def _says_nothing(suffix: str) -> bool:
    """Whether a suffix leaves the kind of file open, as `.001` and `.jpg?w=800` do, and `.bak` or `.jpg~` do not."""
    return not (suffix[1:].isalpha() or suffix.endswith("~") or suffix in OTHER_IMAGES | image_suffixes())


def _is_image(path: Path) -> bool:
    """Whether the file starts with the signature of a usual format."""
    if not path.is_file():  # a pipe would block
        return False
    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError:
        return False
    accepts = (Image.OPEN[name][1] for name in image_formats() if name in USUAL_FORMATS)
    is_text = start.isascii() and b"\0" not in start  # which may well start with BMP's or PPM's two letters
    return not is_text and any(accept and accept(start) is True for accept in accepts)
