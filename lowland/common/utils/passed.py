"""Objects that a Python caller passes. A recipe holds only text, so it names each as `python:NAME`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lowland.common.utils.errors import InputError

PYTHON = "python:"
_objects: dict[str, Any] = {}


@contextmanager
def passing(objects: dict[str, Any]) -> Iterator[None]:
    before = dict(_objects)
    _objects.update(objects)
    try:
        yield
    finally:
        _objects.clear()
        _objects.update(before)


def passed(name: str) -> Any:
    if name not in _objects:
        raise InputError(
            f"'{name}' was an object in a Python call, and a run stores no images. To train, pass it to lowland.train "
            "again. To evaluate or suggest, name images in data.test or data.source, or pass them to lowland.evaluate."
        )
    return _objects[name]


def all_passed() -> dict[str, Any]:
    return dict(_objects)
