"""What a report needs to know of a run, read from Lowland's run folders."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lowland.common import hardware
from lowland.common.meter import Metrics
from lowland.common.run_folder import RunFolder
from lowland.common.stored import read_json
from lowland.common.tracking import read_metrics
from lowland.recipes import build_recipe, load_recipe
from lowland.recipes.keys import SETTLED_KEYS


class Evaluation(NamedTuple):
    """Accuracies after one step, by domain. Without domains, the name is empty."""

    val: dict[str, float]
    test: dict[str, float]
    oracle: dict[str, float]


@dataclass(frozen=True)
class Record:
    dataset: str
    method: str
    protocol: dict[str, Any]
    """Runs are pooled only when this is equal."""
    trial: int
    held_out: tuple[str, ...]
    draw: tuple[int, str]
    """Its number in a search, and the values drawn."""
    finished: bool
    evaluations: dict[int, Evaluation]


def read_run(path: Path) -> Record | None:
    """A run, or one that a sweep has planned."""
    folder = RunFolder(path)
    started = folder.config.exists() and folder.split.exists()
    if folder.plan.exists():
        about = read_json(folder.plan)
        recipe = build_recipe(about["recipe"])
        ran = load_recipe(str(folder.config)).settings if started else recipe.settings.resolved(hardware.best_device())
        recipe = recipe.changed({key: getattr(ran, key) for key in SETTLED_KEYS})
    elif started:
        about, recipe = read_json(folder.split), load_recipe(str(folder.config))
    else:
        return None

    protocol: dict[str, Any] = recipe.protocol() | {"data": about["fingerprint"], "suite": "Lowland"}
    trial, held_out = protocol.pop("seed"), protocol.pop("data.test_domain", None) or []
    del protocol["log_every"]
    protocol["micro_batch"] = recipe.settings.micro_batch  # it may change within a run, but BatchNorm feels it
    finished = folder.result.exists()
    lines = read_metrics(folder.metrics) if finished else []
    return Record(
        dataset=about["dataset"],
        method=recipe.settings.method,
        protocol=protocol,
        trial=trial,
        held_out=(held_out,) if isinstance(held_out, str) else tuple(sorted(set(held_out))),
        draw=(about.get("draw", 0), json.dumps(about.get("drawn", {}))),
        finished=finished,
        evaluations={line["step"]: scores for line in lines if (scores := _evaluation(line)).test},
    )


def _evaluation(line: Metrics) -> Evaluation:
    scores = Evaluation({}, {}, {})
    for key, value in line.items():
        if key.startswith("accuracy/"):
            role, _, domain = key.removeprefix("accuracy/").partition("/")
            getattr(scores, role)[domain] = value
    return scores
