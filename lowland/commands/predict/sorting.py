"""`predict --sort`: copies of the images in the folders of their labels."""

import json
import os
import re
import shutil
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from lowland.data.images import content_hash
from lowland.utils.files import PARTIAL
from lowland.utils.messages import InputError, counted, note, some, warn

UNSURE = "unsure"
NOT_IN_A_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|%]|^\.|[. ]$')
"""What would lead out of the folder, hide it, or be refused by Windows."""
RECORD = ".sorted.jsonl"
"""Lists the copies that sorting has made. Any other file was put there by the user, and stays where it is."""


class Sorter:
    def __init__(self, root: Path, classes: list[str], abstains: bool) -> None:
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file. Name a folder in --sort.")
        if abstains and UNSURE in map(str.casefold, classes):
            raise InputError(f"The class '{UNSURE}' would share {root / UNSURE} with the images that get no label.")
        self.root, self.left = root, list[Path]()
        self._unread = defaultdict[str, list[Path]](list)  # the files that are there, by their names without a number
        for file in filter(Path.is_file, sorted(root.glob("*/*"))):
            self._unread[_unnumbered(file)].append(file)
        self._there, self._numbers = dict[tuple[str, int], Path](), Counter[Path]()
        self._ours, self._renamed = set[tuple[str, int]](), defaultdict[int, list[Path]](list)
        for line in (root / RECORD).read_text().splitlines() if (root / RECORD).exists() else []:
            with suppress(ValueError):  # a line that a full disk cut short
                self._ours.add(tuple(json.loads(line)))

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

    def expect(self, paths: list[str]) -> None:
        """Notes the earlier copies whose names none of these images has, since their originals may have new ones."""
        names = {_unnumbered(Path(path)) for path in paths}
        for entry, content in sorted(self._ours):
            if _unnumbered(Path(entry)) not in names:
                self._renamed[content].append(self.root / entry)

    def place(self, path: str, content: int, label: str | None) -> None:
        """Copies an image into its label's folder, or moves an earlier copy there. `content` is the image's hash."""
        source, folder = Path(path), self.root / folder_name(label or UNSURE)
        name = _unnumbered(source)
        for file in self._unread.pop(name, []):
            self._there[name, content_hash(file.read_bytes())] = file
        earlier = self._there.get((name, content)) or self._under_another_name(content)
        if earlier and earlier.parent == folder:
            return
        if earlier and self._entry(earlier, content) not in self._ours:
            self.left.append(earlier)
            return
        target = self._free_name(folder, source)
        try:
            self._put(earlier or source, target, moves=bool(earlier))
            with (self.root / RECORD).open("a") as record:
                record.write(f"\n{json.dumps(self._entry(target, content))}")
        except OSError as error:  # which would name the image that was read
            raise OSError(error.errno, error.strerror, str(target)) from error
        self._there[name, content] = target

    def tell_of_left(self) -> None:
        if self.left:
            warn(
                f"Leaving {counted(len(self.left), 'image')} in the folder of another label, where no --sort has put "
                f"them: {some(self.left)}."
            )

    def _under_another_name(self, content: int) -> Path | None:
        files = self._renamed.pop(content, [])
        return next((file for file in files if file.is_file() and content_hash(file.read_bytes()) == content), None)

    def _entry(self, file: Path, content: int) -> tuple[str, int]:
        return file.relative_to(self.root).as_posix(), content

    def _free_name(self, folder: Path, source: Path) -> Path:
        """A name that is taken gets a number."""
        while True:
            self._numbers[folder / source.name] += 1
            number = self._numbers[folder / source.name]
            target = folder / (source.name if number == 1 else f"{source.stem} ({number}){source.suffix}")
            if not (target.exists() or target.is_symlink()):
                return target

    def _put(self, source: Path, target: Path, moves: bool) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if moves:
            source.rename(target)
            return
        partial = target.with_name(f".{os.getpid()}{PARTIAL}")
        try:  # so that a copy that is cut short never passes for the image
            shutil.copy2(source, partial)
            partial.rename(target)
        finally:
            partial.unlink(missing_ok=True)


def _unnumbered(file: Path) -> str:
    return re.sub(r"( \(\d+\))+$", "", file.stem) + file.suffix


def folder_name(label: str) -> str:
    """Returns the label, with each character that a folder's name cannot have written as in a URL."""
    return NOT_IN_A_NAME.sub(lambda match: f"%{ord(match[0]):02X}", label)
