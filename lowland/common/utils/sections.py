"""Dotted keys, such as `data.labels`, over nested sections."""

from collections.abc import Mapping
from typing import Any

from lowland.common.utils.errors import InputError
from lowland.common.utils.yaml_text import MAX_NESTING


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes` laid over it, section by section."""
    merged = dict(base)
    for dotted, value in changes.items():
        if str(dotted).count(".") >= MAX_NESTING:
            raise InputError(f"The key {dotted:.40}... is nested over {MAX_NESTING} levels deep.")
        key, dot, rest = str(dotted).partition(".")
        value = {rest: value} if dot else value
        old = merged.get(key)
        merged[key] = merge(old if isinstance(old, dict) else {}, value) if isinstance(value, dict) else value
    return merged


def flatten(sections: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in sections.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat
