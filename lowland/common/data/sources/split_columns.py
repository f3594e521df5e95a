"""Which rows of a table are for training, validation and test."""

from collections.abc import Mapping, Sequence

from lowland.common.data.sources.aliases import SPLIT_COLUMNS, SPLIT_FLAGS, SPLITS, TRUTHS, split_named, tidy
from lowland.common.data.sources.columns import Reading
from lowland.common.utils.console import note
from lowland.common.utils.errors import InputError, some

Allowed = set[str]
MOST_SPLITS = 12
ROLES = ("train", "test", "val", "unlabeled")
"""A row gets the first that its columns allow."""


def splits_of(table: Mapping[str, Sequence[str]], lines: Sequence[int], reading: Reading, where: str) -> list[str]:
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


def _meanings(header: str, values: set[str], certain: bool, reading: Reading, where: str) -> dict[str, Allowed]:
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
