"""A recipe's keys: the overrides that change them, the roles that they declare, and the message for a wrong one."""

import json
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from lowland.common.part import Part
from lowland.data.settings import require_unambiguous
from lowland.run.registry import PARTS, TASKS
from lowland.utils.messages import InputError, suggest
from lowland.utils.settings import Role, Settings
from lowland.utils.yaml_text import flatten, parse

S = TypeVar("S", bound=Settings)
Override = str | Mapping[str, Any]
"""A KEY=VALUE text, or keys with their values."""


@cache
def leaves(section: type[Settings], prefix: str = "") -> list[tuple[str, FieldInfo]]:
    """Every field under a section, by its dotted key."""
    found = []
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            found += leaves(field.annotation, f"{prefix}{name}.")
        else:
            found.append((prefix + name, field))
    return found


def validate(section: type[S], content: Any, prefix: str, all_keys: list[str]) -> S:
    try:
        if issubclass(section, Part):  # as JSON, so that a user's strict field may be a tuple, an enum or a path
            return section.model_validate_json(json.dumps(content, default=repr))
        return section.model_validate(content)
    except ValidationError as error:
        raise InputError(_explain(error, prefix, all_keys)) from None


def _explain(error: ValidationError, prefix: str, all_keys: list[str]) -> str:
    # A misspelled key comes first, because it may be why another is missing.
    findings = sorted(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden")
    dotted = [(prefix + ".".join(map(str, finding["loc"]))).rstrip(".") for finding in findings]
    first, key = findings[0], dotted[0]
    if first["type"] == "extra_forbidden":
        if isinstance(first["input"], dict) and first["input"]:
            key += f".{next(iter(first['input']))}"
        return f"Unknown key '{key}'. {_nearest_key(key, all_keys)}"
    if first["type"] == "missing" or (key == "data.source" and first["input"] is None):
        needed = "data.source" if key == "data" else key
        return f"The recipe needs {needed}. Add {needed}=VALUE to the command."
    if first["type"] == "model_type":
        inner = [name for name in all_keys if name.startswith(f"{key}.")]
        return f"{key} is a section, not a value. Set one of its keys: {', '.join(inner) or 'it has none'}."

    # Each alternative of a union reports on its own, under a path that goes on past the key.
    key = next((name for name in all_keys if f"{key}.".startswith(f"{name}.")), key)
    wishes = [
        finding["msg"].removeprefix("Value error, ").replace("Input should", "must").replace("a valid ", "a ")
        for finding, path in zip(findings, dotted, strict=True)
        if f"{path}.".startswith(f"{key}.")
    ]
    wish = ", or ".join(dict.fromkeys(wishes)).replace("or must be ", "or ").replace("a integer", "a whole number")
    return f"{key} {wish}, but is {first['input']!r:.80}."


def _nearest_key(key: str, all_keys: list[str]) -> str:
    section, _, name = key.rpartition(".")
    misplaced = [other for other in all_keys if other.rpartition(".")[2] == name]
    siblings = [other for other in all_keys if other.rpartition(".")[0] == section]
    if near := get_close_matches(key, misplaced, n=1, cutoff=0) or get_close_matches(key, all_keys, n=1):
        return suggest(near[0], near)
    return suggest(key, siblings or sorted({other.split(".")[0] for other in all_keys}))


_FIELDS = [leaf for task in TASKS.values() for leaf in leaves(task.settings_class)]
_FIELDS += [leaf for name, part in PARTS.items() for leaf in leaves(part, f"{name}.")]


@cache
def keys_with(*roles: Role) -> list[str]:
    """Returns the keys, of either task and of the built-in parts, that have any of these roles."""
    return list(dict.fromkeys(key for key, field in _FIELDS if any(role in field.metadata for role in roles)))


def split_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Returns the text of each KEY=VALUE, by key."""
    texts: dict[str, str] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise InputError(f"'{override}' is not an override. Write KEY=VALUE, as in steps=1000, with no spaces.")
        texts[key] = text
    return texts


def parse_overrides(overrides: Iterable[Override]) -> dict[str, Any]:
    """Returns the value of each key, in the plain types that a recipe's file holds."""
    values: dict[str, Any] = {}
    for override in overrides:
        if isinstance(override, Mapping):
            values |= flatten(to_jsonable_python(dict(override), fallback=_plain))
        elif not isinstance(override, str):
            raise InputError(f"An override is a KEY=VALUE text or a dict, and no {type(override).__name__}.")
        else:
            values |= {key: parse_value(key, text) for key, text in split_overrides([override]).items()}
    for key in values.keys() & keys_with(Role.LOCATION):
        for location in values[key] if isinstance(values[key], list) else [values[key]]:
            require_unambiguous(str(location))
    return values


def parse_value(key: str, text: str) -> Any:
    """Reads only lists, mappings and quoted text as YAML, so a `#` or a `:` in a path is just a character."""
    if text.startswith(("[", "{", '"', "'")) or all(letter.isalnum() or letter in "+-." for letter in text):
        return parse(text, f"The value of {key}")
    return text


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
