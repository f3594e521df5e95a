"""Train image classifiers from few labels, or for domains they have never seen.

The public API is `__all__` and what docs/new-method.md names; everything else may move.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowland.common.methods.inconsistency import local_inconsistency
    from lowland.common.methods.projection import project_labels, projection_cross_entropy
    from lowland.inference.classifier import load
    from lowland.inference.evaluate import evaluate
    from lowland.inference.export import export
    from lowland.inference.suggest import suggest
    from lowland.training import train

__all__ = [
    "evaluate",
    "export",
    "load",
    "local_inconsistency",
    "project_labels",
    "projection_cross_entropy",
    "suggest",
    "train",
]

_HOMES = {"train": "training", "load": "inference.classifier"}
_HOMES |= {name: f"inference.{name}" for name in ("evaluate", "export", "suggest")}
_HOMES |= dict.fromkeys(["project_labels", "projection_cross_entropy"], "common.methods.projection")
_HOMES |= {"local_inconsistency": "common.methods.inconsistency"}


def __getattr__(name: str) -> Any:
    # Imported on first use, because torch takes seconds to load and `lowland --help` does not need it.
    if name not in _HOMES:
        raise AttributeError(f"module 'lowland' has no attribute {name!r}")
    return getattr(import_module(f"lowland.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
