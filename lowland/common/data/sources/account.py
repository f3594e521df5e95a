"""Accounts for everything under a source: each file is used, or left out for a reason."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from lowland.common.utils.errors import InputError

HIDDEN, LEFTOVER, MASK = "hidden files", "leftovers of systems and drives", "masks"
NO_IMAGE, UNUSED = "files that are no images", "images that no split or table takes"


@dataclass
class Account:
    judges: bool = True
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
        if self.judges:
            raise InputError(message)

    def by_reason(self, used: set[str]) -> dict[str, list[str]]:
        """Returns all that is not among the `used` files."""
        reasons = dict.fromkeys(self.images, UNUSED) | {str(path): reason for path, reason in self.left_out.items()}
        found = defaultdict(list)
        for path in sorted(reasons.keys() - used - set(map(str, self.tables))):
            found[reasons[path]].append(path)
        return found
