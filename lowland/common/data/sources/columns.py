"""Which column of a table holds what."""

from collections.abc import Sequence
from typing import NamedTuple

from lowland.common.data.decoding import PixelRange
from lowland.common.data.sources.aliases import COLUMNS, GROUP_COLUMNS, RARER_COLUMNS, tidy
from lowland.common.settings import Name, Settings
from lowland.common.utils.errors import InputError, some


class Columns(Settings):
    image: Name | None = None
    """The column of images, or of a manifest's paths. `null` finds it by its type or a usual name."""
    label: Name | None = None
    """The column of classes. `null` finds it by its type or a usual name."""
    domain: Name | None = None
    """The column of domains. `null` takes one named `domain`, if there is one."""
    split: Name | None = None
    """The column that says which images are for training, validation or test. `null` finds it by its values."""

    def names_for(self, role: str) -> Sequence[str]:
        named = getattr(self, role)
        return [tidy(named)] if named else COLUMNS[role]


class Reading(NamedTuple):
    """What a recipe tells the readers."""

    columns: Columns = Columns()
    group: str | None = None
    pixel_range: PixelRange = None
    labeled: bool = True
    """Whether the source must have labels. If not, its folders are no classes."""

    def find(self, role: str, headers: Sequence[str], where: str, by_type: Sequence[str] = ()) -> str | None:
        """The header for `role`. `by_type` are the columns of the right type, which count where no name does."""
        names = self.columns.names_for(role)
        found = [header for header in headers if tidy(header) == names[0]]
        found = found or [header for header in headers if tidy(header) in names]
        if getattr(self.columns, role) and not found:
            raise InputError(f"data.columns.{role}: {where} has no such column. Choose from: {some(headers, 20)}.")
        found = found or list(by_type)
        if not found:
            found = [header for name in RARER_COLUMNS.get(role, ()) for header in headers if tidy(header) == name][:1]
        if len(found) > 1:
            raise InputError(f"In {where}, any of {some(found)} could be the {role}. Name one in data.columns.{role}.")
        return found[0] if found else None

    def group_column(self, headers: Sequence[str]) -> str | None:
        return next((header for header in headers if self.group and tidy(header) == tidy(self.group)), None)

    def likely_group_columns(self, headers: Sequence[str]) -> list[str]:
        return [] if self.group else [header for header in headers if GROUP_COLUMNS.fullmatch(tidy(header))]
