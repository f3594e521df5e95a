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
    from lowland.training import train

__all__ = ["evaluate", "load", "local_inconsistency", "project_labels", "projection_cross_entropy", "train"]

_HOMES = {
    "evaluate": "lowland.inference.evaluate",
    "load": "lowland.inference.classifier",
    "local_inconsistency": "lowland.common.methods.inconsistency",
    "project_labels": "lowland.common.methods.projection",
    "projection_cross_entropy": "lowland.common.methods.projection",
    "train": "lowland.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, because torch takes seconds to load and `lowland --help` does not need it.
    if name not in _HOMES:
        raise AttributeError(f"module 'lowland' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
