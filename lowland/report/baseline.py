"""The row that each row of a table is compared with."""

from dataclasses import dataclass
from typing import Any, Self

from lowland.common.settings import Role
from lowland.common.utils.errors import InputError
from lowland.recipes.keys import keys_with, parse_value, split_overrides
from lowland.registry import PARTS, parts_of, spelling
from lowland.report.records import Record

Protocol = dict[str, Any]
# A paired difference means nothing between rows that differ in one of these.
SAME_PROBLEM = ("suite", "data", *keys_with(Role.SPLIT, Role.LABELS))


@dataclass(frozen=True)
class Baseline:
    method: str
    """As protocols spell it."""
    settings: dict[str, Any]

    @classmethod
    def named(cls, text: str, records: list[Record]) -> Self:
        """Finds it from METHOD [KEY=VALUE ...]."""
        name, *overrides = text.split() or [text]
        methods = {record.protocol["method"]: record.method for record in records}
        method = _as_spelled(name, methods)
        baseline = cls(method, {key: parse_value(key, value) for key, value in split_overrides(overrides).items()})
        if text != "erm" and not any(baseline.includes(record.protocol) for record in records):
            choices = f"Choose from: {', '.join(methods.values())}"
            if method in methods:
                choices = "Copy its settings from the table"
            raise InputError(f"No run is of the --baseline {text}. {choices}.")
        return baseline

    def includes(self, protocol: Protocol) -> bool:
        return all(key in protocol and protocol[key] == value for key, value in self.keys.items())

    @property
    def keys(self) -> Protocol:
        return {"method": self.method} | self.settings

    def partner(self, protocol: Protocol, others: list[Protocol]) -> int | None:
        """Which of `others` is the baseline with the same settings, or else the only one on the same problem."""
        if self.includes(protocol):
            return None
        for keys in (protocol.keys() - self.keys.keys(), protocol.keys() & SAME_PROBLEM):
            alike = [
                index
                for index, other in enumerate(others)
                if self.includes(other) and all(other.get(key, protocol[key]) == protocol[key] for key in keys)
            ]
            if len(alike) == 1:
                return alike[0]
        return None


def _as_spelled(name: str, methods: dict[str, str]) -> str:
    """Returns a method's one spelling. `methods` has the runs' own names by theirs, and knows of users' parts."""
    if name.lower() in methods:
        return name.lower()
    for spelled, named in methods.items():
        if set(name.split("+")) == set(named.split("+")):
            return spelled
    return spelling({part: PARTS[part] for part in parts_of(name)})
