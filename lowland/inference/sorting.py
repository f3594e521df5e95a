"""`predict --sort`: copies each image into the folder of its label."""

import filecmp
import re
import shutil
from itertools import count
from pathlib import Path
from tempfile import NamedTemporaryFile

from lowland.common.utils.console import counted, note
from lowland.common.utils.errors import InputError
from lowland.common.utils.stored import PARTIAL

UNSURE = "unsure"
NOT_IN_A_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|%]|^\.|[. ]$')
"""What would lead out of the folder, hide it, or be refused by Windows."""


class Sorter:
    def __init__(self, root: Path, classes: list[str], abstains: bool) -> None:
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file. Name a folder in --sort.")
        if abstains and UNSURE in map(str.casefold, classes):
            raise InputError(f"The class '{UNSURE}' would share {root / UNSURE} with the images that get no label.")
        self.root = root

    def without_copies(self, paths: list[str], places: list[Path]) -> list[str]:
        """Returns the `paths` without the copies that an earlier `--sort` has made inside one of the `places`."""
        root = self.root.resolve()
        if root in (place.resolve() for place in places):
            raise InputError(f"The copies would mix with the images in {self.root}. Name another folder in --sort.")
        if not any(root.is_relative_to(place.resolve()) for place in places):
            return paths
        kept = [path for path in paths if Path(path).parent.resolve().parent != root]
        if len(kept) < len(paths):
            note(f"Leaving out {counted(len(paths) - len(kept), 'image')} already in the folders of {self.root}.")
        return kept

    def copy(self, path: str, label: str | None) -> None:
        """Copies an image into its label's folder, unless it is there. A name that is taken gets a number."""
        source, folder = Path(path), self.root / folder_name(label or UNSURE)
        folder.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            target = folder / (source.name if number == 1 else f"{source.stem} ({number}){source.suffix}")
            if target.is_file() and filecmp.cmp(source, target, shallow=False):
                return
            if not (target.exists() or target.is_symlink()):
                break
        with NamedTemporaryFile(dir=folder, prefix=".", suffix=PARTIAL, delete=False) as file:
            partial = Path(file.name)
        try:  # so that a copy that is cut short never passes for the image
            shutil.copy2(source, partial)
            partial.rename(target)
        finally:
            partial.unlink(missing_ok=True)


def folder_name(label: str) -> str:
    """Returns the label, with each character that a folder's name cannot have written as in a URL."""
    return NOT_IN_A_NAME.sub(lambda match: f"%{ord(match[0]):02X}", label)
