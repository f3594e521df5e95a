"""Objects that a Python caller passes. A recipe's keys hold only text, so they name each as `python:NAME`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from lowland.common.utils.errors import InputError

PYTHON = "python:"
Passed = Mapping[str, Any]
"""The objects by those names."""
NOTHING: Passed = MappingProxyType({})


def passed_object(name: str, passed: Passed) -> Any:
    if name not in passed:
        raise InputError(
            f"'{name}' was an object in a Python call, and a run stores no images. To train, pass it to lowland.train "
            "again. To evaluate or suggest, name images in data.test or data.source, or pass them to lowland.evaluate."
        )
    return passed[name]
