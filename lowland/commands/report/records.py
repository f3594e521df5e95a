"""What a report needs to know of a run, read from Lowland's run folders or from DomainBed's `results.jsonl`."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from lowland.common.methods.kinds import Averaging
from lowland.data.benchmarks import BENCHMARKS
from lowland.run.folder.migrate import made_two_passes
from lowland.run.folder.result import read_metrics
from lowland.run.folder.run_folder import Measured, RunFolder
from lowland.run.recipes import build_recipe, changed, protocol_of, stored_recipe
from lowland.run.recipes.keys import keys_with
from lowland.utils.messages import InputError, warn
from lowland.utils.meter import Metrics
from lowland.utils.settings import Role
from lowland.utils.yaml_text import flatten

DOMAINBED_LOG = "results.jsonl"
DOMAINS = {name: benchmark.domains for name, benchmark in BENCHMARKS.items()}
PROTOCOL_ARGUMENTS = ("steps", "checkpoint_freq", "hparams", "holdout_fraction", "uda_holdout_fraction", "task")
# DomainBed's defaults for these have changed over the years, and no search draws them.
PROTOCOL_HPARAMS = ("data_augmentation", "resnet18", "resnet50_augmix", "freeze_bn", "vit", "dinov2")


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
    interval: list[float] | None = None
    """Of the cross-validated accuracy, at 95%."""
    measures: dict[str, Measured] = field(default_factory=dict)
    images: int = 0
    """How many it was scored on, if that was by folds. Other seeds only deal the same images anew."""
    curve: dict[int, Evaluation] = field(default_factory=dict)
    """All evaluations, with those that cannot be selected."""
    folder: RunFolder | None = None
    name: str | None = None
    """That of its folder, if it is a fitted head whose folder the user named. Its method would say nothing."""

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
    if settings.data.labels_pattern and isinstance(settings.data.labels, list):  # each seed has its own list
        protocol["data.labels"] = len(settings.data.labels)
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
    curve = {line["step"]: scores for line in lines if any(scores := _evaluation(line))}
    averaging = recipe.method.one(Averaging)
    if result and ((averaging and averaging.last_step_wins) or result.selection in settings.parts):
        lines = [line for line in lines if line["step"] == result.step]
    lines.sort(key=lambda line: not line["step"])  # step 0 loses a tie, as it does in training
    evaluations = {line["step"]: curve[line["step"]] for line in lines if line["step"] in curve}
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
        interval=folds["interval"] if folds else None,
        measures=folder.read_measures(),
        images=len(split.get("test", ())) if settings.data.folds else folds["images"] if folds else 0,
        curve=curve,
        folder=folder,
        name=None if settings.steps or folder.path.name.startswith("seed=") else folder.path.name,
    )


def _evaluation(line: Metrics) -> Evaluation:
    scores = Evaluation({}, {}, {})
    for key, value in line.items():
        if key.startswith("accuracy/"):
            role, _, domain = key.removeprefix("accuracy/").partition("/")
            getattr(scores, role)[domain] = value
    return scores


def read_domainbed_logs(paths: list[Path]) -> list[Record]:
    """A log with no `done` file beside it counts as finished if it is as long as any other of its protocol."""
    records = [record for path in paths for record in _read_log(path)]
    _require_same_hparams(records)
    longest: dict[str, int] = {}
    for record in records:
        kind = repr((record.dataset, record.protocol))
        longest[kind] = max(longest.get(kind, 0), *record.evaluations)
    return [
        replace(run, finished=run.finished or max(run.evaluations) == longest[repr((run.dataset, run.protocol))])
        for run in records
    ]


def _require_same_hparams(records: list[Record]) -> None:
    """Refuses logs of one draw whose `hparams` differ, as after a default was edited. They are two experiments."""
    first: dict[str, dict[str, Any]] = {}
    for run in records:
        draw, own = run.draw[0], json.loads(run.draw[1])
        other = first.setdefault(repr((run.dataset, run.protocol, draw, run.trial if draw else None)), own)
        if key := next((key for key in own if other.get(key, own[key]) != own[key]), None):
            raise InputError(
                f"Two logs of {run.method} on {run.dataset} have hparams_seed {draw}, but {key} is {other[key]} in one "
                f"and {own[key]} in the other. They are two experiments, so report their folders apart."
            )


def _read_log(path: Path) -> list[Record]:
    """DomainBed appends to a log, so it may hold several runs. Of those with the same arguments, the last counts."""
    texts = [text for text in path.read_text("utf-8-sig", errors="replace").splitlines() if text.strip()]
    lines = []
    for number, text in enumerate(texts, 1):
        try:
            lines.append(json.loads(text))
        except json.JSONDecodeError:
            if number < len(texts):
                raise InputError(f"{path}, line {number} is not JSON. Repair the file, or move it away.") from None
            warn(f"{path} ends in the middle of a line, which is left out.")
    try:
        runs: dict[str, list[dict[str, Any]]] = {}
        for line in lines:
            run = runs.setdefault(json.dumps(line["args"], sort_keys=True), [])
            run[:] = [line] if run and line["step"] <= run[-1]["step"] else [*run, line]
        done = path.with_name("done").exists()
        return [_record(run, done and run[-1] is lines[-1]) for run in runs.values()]
    except (KeyError, TypeError, IndexError) as error:
        raise InputError(f"{path} is not a DomainBed log ({error!r}). Move it out of the report's folders.") from error


def _record(lines: list[dict[str, Any]], finished: bool) -> Record:
    arguments, hparams = lines[0]["args"], lines[0].get("hparams", {})
    count = sum(key.startswith("env") and key.endswith("_out_acc") for key in lines[0])
    names = DOMAINS.get(arguments["dataset"], [])
    names = names if len(names) == count else [f"env{index}" for index in range(count)]
    held_out = arguments["test_envs"]
    sources = [index for index in range(count) if index not in held_out]

    def scores(line: dict[str, Any], domains: list[int], part: str) -> dict[str, float]:
        return {names[index]: line[f"env{index}_{part}_acc"] for index in domains}

    protocol = {"suite": "DomainBed", "method": arguments["algorithm"].lower()}
    protocol |= {f"args.{key}": arguments.get(key) for key in PROTOCOL_ARGUMENTS}
    protocol |= {f"hparams.{key}": hparams.get(key) for key in PROTOCOL_HPARAMS}
    evaluations = {
        line["step"]: Evaluation(
            scores(line, sources, "out"), scores(line, held_out, "in"), scores(line, held_out, "out")
        )
        for line in lines
    }
    return Record(
        dataset=arguments["dataset"],
        method=arguments["algorithm"],
        protocol=protocol,
        trial=arguments["trial_seed"],
        held_out=tuple(sorted(names[index] for index in held_out)),
        draw=(arguments["hparams_seed"], json.dumps(hparams, sort_keys=True)),
        finished=finished,
        evaluations=evaluations,
        curve=evaluations,
    )
