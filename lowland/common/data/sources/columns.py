"""Which column of a table holds what."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lowland.common.data.decoding import PixelRange
from lowland.common.data.sources.account import Account
from lowland.common.data.sources.aliases import COLUMNS, OTHER_LABELS, RARER_COLUMNS, tidy
from lowland.common.settings import Name, Settings
from lowland.common.utils.errors import InputError, some


class Columns(Settings):
    image: Name | None = None
    """The column of images, or of a manifest's paths. `null` finds it by its type or a usual name."""
    label: Name | None = None
    """The column of classes. `null` finds it by its type or a usual name."""
    domain: Name | None = None
    """The column of domains. `null` takes one named `domain`, if there is one."""
    split: Name | Literal[False] | None = None
    """The column that says which images are for training, validation or test. `null` finds it by its values, and
    `false` says that there is none."""

    def names_for(self, role: str) -> Sequence[str]:
        named = getattr(self, role)
        return [tidy(named)] if named else COLUMNS[role]


@dataclass(frozen=True)
class Reading:
    """What a recipe tells the readers."""

    columns: Columns = field(default_factory=Columns)
    group: str | None = None
    pixel_range: PixelRange = None
    labeled: bool = True
    """Whether the source must have labels. If not, its folders are no classes."""
    account: Account = field(default_factory=Account)
    classes: Sequence[str] = ()
    """The names in `data.classes`. If there are any, an image need not lie in a class's folder."""

    def find(self, role: str, headers: Sequence[str], where: str, by_type: Sequence[str] = ()) -> str | None:
        """Returns the header for `role`. `by_type` are the columns of the right type, which count if no name does."""
        names = self.columns.names_for(role)
        found = [header for header in headers if tidy(header) == names[0]]
        found = found or [header for header in headers if tidy(header) in names]
        if getattr(self.columns, role) and not found:
            raise InputError(f"data.columns.{role}: {where} has no such column. Choose from: {some(headers, 20)}.")
        found = found or list(by_type) or _rarer(role, headers)[:1]
        if len(found) > 1:
            raise InputError(_several(role, found, where))
        return found[0] if found else None

    def require_one_label(self, label: str, columns: Mapping[str, Sequence[str]], where: str) -> None:
        """Refuses a guess among columns that could each be the label, unless they only name its classes otherwise."""
        if self.columns.label or not self.labeled:
            return
        own, is_plain = set(columns[label]), tidy(label) == COLUMNS["label"][0]
        rivals = [header for header in columns if OTHER_LABELS.fullmatch(tidy(header))] + _rarer("label", list(columns))
        for other in rivals:
            theirs, pairs = set(columns[other]), set(zip(columns[label], columns[other], strict=True))
            # A column that is plainly named `label` may have finer or coarser classes beside it.
            most_pairs = max(len(own), len(theirs)) if is_plain else min(len(own), len(theirs))
            if len(pairs) > most_pairs and len(theirs) > 1:
                self.account.doubt(_several("label", [label, other], where))


def _rarer(role: str, headers: Sequence[str]) -> list[str]:
    return [header for name in RARER_COLUMNS.get(role, ()) for header in headers if tidy(header) == name]


def _several(role: str, found: list[str], where: str) -> str:
    return f"In {where}, any of {some(found)} could be the {role}. Name one, as in data.columns.{role}={found[0]}."
