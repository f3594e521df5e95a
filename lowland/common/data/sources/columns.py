"""Which column of a table holds what."""

from collections.abc import Sequence

from lowland.common.settings import Name, Settings
from lowland.common.utils.errors import InputError, some

# The first name of each wins. Among the others, only one may be present.
USUAL_NAMES = {
    "image": ("path", "image", "img", "file", "filename", "file_name", "filepath", "file_path", "image_path"),
    "label": ("label", "fine_label", "labels", "class", "category"),
    "domain": ("domain",),
}


class Columns(Settings):
    image: Name | None = None
    """The column of images, or of a manifest's paths. `null` finds it by its type or a usual name."""
    label: Name | None = None
    """The column of classes, likewise."""
    domain: Name | None = None
    """The column of domains. `null` takes one named `domain`, if there is one."""

    def names_for(self, role: str) -> Sequence[str]:
        named = getattr(self, role)
        return [tidy(named)] if named else USUAL_NAMES[role]

    def find(self, role: str, headers: Sequence[str], where: str, by_type: Sequence[str] = ()) -> str | None:
        """The header for `role`. `by_type` are the columns of the right type, which count where no name does."""
        names = self.names_for(role)
        found = [header for header in headers if tidy(header) == names[0]]
        found = found or [header for header in headers if tidy(header) in names]
        if getattr(self, role) and not found:
            raise InputError(f"data.columns.{role}: {where} has no such column. Choose from: {some(headers, 20)}.")
        found = found or list(by_type)
        if len(found) > 1:
            raise InputError(f"In {where}, any of {some(found)} could be the {role}. Name one in data.columns.{role}.")
        return found[0] if found else None


def group_column(group: str | None, headers: Sequence[str]) -> str | None:
    return next((header for header in headers if group and tidy(header) == tidy(group)), None)


def tidy(header: str) -> str:
    return "_".join(header.casefold().split())
