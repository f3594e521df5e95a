"""A recipe's keys: the overrides that change them, and the roles that their fields declare."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from lowland.common.runs import migrate
from lowland.common.settings import Role
from lowland.common.utils.errors import InputError
from lowland.common.utils.sections import flatten
from lowland.common.utils.yaml_text import parse
from lowland.recipes.validation import leaves
from lowland.registry import PARTS, TASKS

Override = str | Mapping[str, Any]
"""A KEY=VALUE text, or keys with their values."""
_FIELDS = [leaf for task in TASKS.values() for leaf in leaves(task.settings)]
_FIELDS += [leaf for name, part in PARTS.items() for leaf in leaves(part, f"{name}.")]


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
    return migrate.without_retired_keys(values)


def parse_value(key: str, text: str) -> Any:
    """Reads only lists, mappings and quoted text as YAML, so a `#` or a `:` in a path is just a character."""
    if text.startswith(("[", "{", '"', "'")) or all(letter.isalnum() or letter in "+-." for letter in text):
        return parse(text, f"The value of {key}")
    return text


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
