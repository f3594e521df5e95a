"""What a report needs to know of a run, read from Lowland's run folders."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from lowland.common.methods.kinds import Averaging
from lowland.common.runs.migrate import made_two_passes
from lowland.common.runs.result import read_metrics
from lowland.common.runs.run_folder import Measured, RunFolder
from lowland.common.settings import Role
from lowland.common.utils.console import warn
from lowland.common.utils.meter import Metrics
from lowland.common.utils.sections import flatten
from lowland.recipes import build_recipe, changed, protocol_of, stored_recipe
from lowland.recipes.keys import keys_with


class Evaluation(NamedTuple):
    """Accuracies after one step, by domain. Without domains, the name is empty."""

    val: dict[str, float]
    test: dict[str, float]
    oracle: dict[str, float]
    balanced: float | None = None
    """A run stores it only for the step that it selected."""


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
    locations: dict[str, Any] = field(default_factory=dict)
    """Where its data was. The protocol has only the data's fingerprint."""
    minutes: float | None = None
    flops: int | None = None
    collapsed: bool = False
    cross_validated: float | None = None
    measures: dict[str, Measured] = field(default_factory=dict)
    images: int = 0
    """How many it was scored on, if that was by folds. Other seeds only deal the same images anew."""

    @property
    def folds(self) -> int:
        """Into how many its images were cut, of which it was tested on one."""
        return self.protocol.get("data.folds") or 1

    @property
    def adapted(self) -> bool:
        return bool(self.protocol.get("data.adapt"))


def read_runs(paths: list[Path]) -> list[Record]:
    """The runs in these folders, and those that a sweep has only planned."""
    records = [record for path in paths if (record := _read_run(RunFolder(path)))]
    finished = [record.protocol for record in records if record.finished]
    return [
        record if record.finished else replace(record, protocol=_settled(record.protocol, finished))
        for record in records
    ]


def _settled(protocol: dict[str, Any], finished: list[dict[str, Any]]) -> dict[str, Any]:
    """An unfinished run's `auto` is expected to become what it did in the finished run that is most like it."""
    nearest = max(
        finished, key=lambda other: sum(other.get(key) == value for key, value in protocol.items()), default={}
    )
    settled = nearest.keys() & {*keys_with(Role.SETTLED), "processes"}
    return protocol | {key: nearest[key] for key in settled if protocol.get(key) == "auto"}


def _read_run(folder: RunFolder) -> Record | None:
    started = folder.config.exists() and folder.split.exists()
    if not started and not folder.plan.exists():
        return None
    split = folder.read_split() or {}
    about = folder.read_plan() or split
    as_run = stored_recipe(folder) if started else build_recipe(about["recipe"], import_parts=False)
    # All draws of a search share the protocol of the recipe that they were drawn for.
    undrawn = flatten(about["recipe"]) if "recipe" in about else {}
    recipe = changed(as_run, {key: undrawn[key] for key in about.get("drawn", {})})

    settings = recipe.settings
    protocol: dict[str, Any] = protocol_of(recipe) | {"data": about["fingerprint"], "suite": "Lowland"}
    if code := (split or about).get("code"):
        protocol["code"] = ",".join(code.values())
    protocol["origins"] = "kept apart" if (split or about).get("origins_kept_apart") else "not grouped"
    protocol["passes"] = "two" if made_two_passes(folder.split, recipe.parts, settings.model) else "as published"
    trial, held_out = protocol.pop("seed"), protocol.pop("data.test_domain", None) or []
    trial = trial * (settings.data.folds or 1) + protocol.pop("data.fold")
    for key in keys_with(Role.LOGGING):
        del protocol[key]
    del protocol["data.no_label"]  # the fingerprint has what these two keys have found
    if protocol["data.group"] == "auto":
        protocol["data.group"] = None
    # These two may change within a run, but BatchNorm and local perturbations feel them.
    protocol["micro_batch"] = settings.micro_batch
    shares_statistics = settings.sync_batchnorm or settings.model.freeze_batchnorm
    feels_processes = settings.perturbation == "local" or not shares_statistics
    result = folder.read_result() if folder.result.exists() else None
    protocol["processes"] = "auto"
    if result:
        protocol["processes"] = result.processes if feels_processes else "any"
    lines = read_metrics(folder.metrics) if result else []
    if result and not {result.step, settings.steps} <= {line["step"] for line in lines}:
        warn(f"{folder.metrics} lacks some of the run's steps, so the run is left out. Restore it from a copy.")
        lines = []
    averaging = recipe.method.one(Averaging)
    if result and ((averaging and averaging.last_step_wins) or result.selection in settings.parts):
        lines = [line for line in lines if line["step"] == result.step]
    lines.sort(key=lambda line: not line["step"])  # step 0 loses a tie, as it does in training
    evaluations = {line["step"]: scores for line in lines if any(scores := _evaluation(line))}
    if result and result.step in evaluations:
        evaluations[result.step] = evaluations[result.step]._replace(balanced=result.balanced_accuracy)
    folds = result.cross_validation if result else None
    method = settings.method
    if result and "soup" in about:  # it has the recipe of one of its runs, and is a row of its own
        protocol |= about["soup"]["varied"]
        method = f"{about['soup']['varied'].get('method', method)} {result.selection}"
        protocol["method"] += f"+{result.selection}"
    return Record(
        dataset=about["dataset"],
        method=method,
        protocol=protocol,
        trial=trial,
        held_out=(held_out,) if isinstance(held_out, str) else tuple(sorted(set(held_out))),
        draw=(about.get("draw", 0), json.dumps(about.get("drawn", {}))),
        finished=bool(result),
        evaluations=evaluations or ({settings.steps: Evaluation({}, {}, {})} if folds else {}),
        locations={key: value for key, value in flatten(recipe.sections()).items() if key in keys_with(Role.LOCATION)},
        minutes=result.seconds / 60 if result else None,
        flops=result.flops if result else None,
        collapsed=bool(result and result.collapsed),
        cross_validated=folds["accuracy"] if folds else None,
        measures=folder.read_measures(),
        images=len(split.get("test", ())) if settings.data.folds else folds["images"] if folds else 0,
    )


def _evaluation(line: Metrics) -> Evaluation:
    scores = Evaluation({}, {}, {})
    for key, value in line.items():
        if key.startswith("accuracy/"):
            role, _, domain = key.removeprefix("accuracy/").partition("/")
            getattr(scores, role)[domain] = value
    return scores
