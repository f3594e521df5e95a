"""Train image classifiers from few labels, or for domains they have never seen.

The public API is `__all__` and what docs/new-method.md names; everything else may move.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowland.commands.evaluate import evaluate
    from lowland.commands.export import export
    from lowland.commands.inference.classifier import load
    from lowland.commands.suggest import suggest
    from lowland.common.methods.sft import project_labels, projection_cross_entropy
    from lowland.common.own_loop import IAM, SFT, local_inconsistency
    from lowland.heads.classifier import FewLabelClassifier
    from lowland.run.training import train

__all__ = [
    "IAM",
    "SFT",
    "FewLabelClassifier",
    "evaluate",
    "export",
    "load",
    "local_inconsistency",
    "project_labels",
    "projection_cross_entropy",
    "suggest",
    "train",
]

_HOMES = {"train": "run.training", "load": "commands.inference.classifier"}
_HOMES |= {name: f"commands.{name}" for name in ("evaluate", "export", "suggest")}
_HOMES |= dict.fromkeys(["project_labels", "projection_cross_entropy"], "common.methods.sft")
_HOMES |= dict.fromkeys(["IAM", "SFT", "local_inconsistency"], "common.own_loop")
_HOMES |= {"FewLabelClassifier": "heads.classifier"}


def __getattr__(name: str) -> Any:
    # Imported on first use, because torch takes seconds to load and `lowland --help` does not need it.
    if name not in _HOMES:
        raise AttributeError(f"module 'lowland' has no attribute {name!r}")
    return getattr(import_module(f"lowland.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
