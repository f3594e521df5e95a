"""Which column of a table holds what, and which of its rows are for training, validation and test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lowland.data.decoding import PixelRange
from lowland.data.sources.listing import Account
from lowland.data.sources.names import (
    COLUMNS,
    OTHER_LABELS,
    RARER_COLUMNS,
    SPLIT_COLUMNS,
    SPLIT_FLAGS,
    SPLITS,
    TRUTHS,
    split_named,
    tidy,
)
from lowland.utils.messages import InputError, note, some
from lowland.utils.settings import Name, Settings

Allowed = set[str]
MOST_SPLITS = 12
ROLES = ("train", "test", "val", "unlabeled")
"""A row gets the first that its columns allow."""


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
class ReaderOptions:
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


def splits_of(
    table: Mapping[str, Sequence[str]], lines: Sequence[int], reading: ReaderOptions, where: str
) -> list[str]:
    """`table` has the columns that hold nothing else, and `lines` number its rows for messages."""
    if reading.columns.split is False:
        return ["train"] * len(lines)
    named = reading.find("split", list(table), where)
    headers = [named] if named else list(table)
    found = {}
    for header in headers:
        if meanings := _meanings(header, set(table[header]), header == named, reading, where):
            found[header] = meanings
    if found.keys() - {named}:
        note(f"In {where}, the splits are those of {some(found)}.")
    splits = []
    for row, line in enumerate(lines):
        allowed = [meanings[table[header][row]] for header, meanings in found.items()]
        if not (roles := [role for role in ROLES if all(role in each for each in allowed)]):
            cells = " and ".join(f"{header} is '{table[header][row]}'" for header in found)
            fix = "Name one column in data.columns.split" if all(allowed) else "Write train, val, test or unlabeled"
            raise InputError(f"{where}, line {line}: {cells}. {fix}.")
        splits.append(roles[0])
    return splits


def _meanings(header: str, values: set[str], certain: bool, reading: ReaderOptions, where: str) -> dict[str, Allowed]:
    """The roles that each value allows. Empty for a column that is about something else."""
    if flag := SPLIT_FLAGS.fullmatch(tidy(header)):
        role, truths = SPLITS[flag[1] or flag[2]], {value: TRUTHS.get(tidy(value)) for value in values}
        if None not in truths.values():
            return {value: {role} if truth else set(ROLES) - {role} for value, truth in truths.items() if any(values)}
        if not certain:
            odd = min(value for value, truth in truths.items() if truth is None)
            raise InputError(
                f"In {where}, '{header}' holds '{odd}'. If it is the split, write 1 and 0. If not, rename it."
            )
    roles = {value: split_named(value) for value in values if value}
    usual_name = tidy(header) in SPLIT_COLUMNS
    if certain or (usual_name and any(roles.values())) or (len(roles) > 1 and all(roles.values())):
        return {value: {role} if role else set() for value, role in roles.items()} | {"": set(ROLES)}
    numbered = usual_name and all(value.isdecimal() for value in roles)
    speaks_of_tests = any(tidy(value).split("_")[0] == "test" for value in roles)
    if 1 < len(values) <= MOST_SPLITS and (numbered or speaks_of_tests or len(set(roles.values()) - {None}) > 1):
        reading.account.doubt(
            f"In {where}, '{header}' holds {some(sorted(roles), MOST_SPLITS)}. If it is the split, write train, val or "
            "test in each cell. If not, set data.columns.split=false."
        )
    return {}
