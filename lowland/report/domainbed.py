"""Reads the `results.jsonl` files that DomainBed itself writes."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowland.common.data.benchmarks import BENCHMARKS
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError
from lowland.report.records import Evaluation, Record

LOG = "results.jsonl"
DOMAINS = {name: benchmark.domains for name, benchmark in BENCHMARKS.items()}
PROTOCOL_ARGUMENTS = ("steps", "checkpoint_freq", "hparams", "holdout_fraction", "uda_holdout_fraction", "task")
# DomainBed's defaults for these have changed over the years, and no search draws them.
PROTOCOL_HPARAMS = ("data_augmentation", "resnet18", "resnet50_augmix", "freeze_bn", "vit", "dinov2")


def read_logs(paths: list[Path]) -> list[Record]:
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
    return Record(
        dataset=arguments["dataset"],
        method=arguments["algorithm"],
        protocol=protocol,
        trial=arguments["trial_seed"],
        held_out=tuple(sorted(names[index] for index in held_out)),
        draw=(arguments["hparams_seed"], json.dumps(hparams, sort_keys=True)),
        finished=finished,
        evaluations={
            line["step"]: Evaluation(
                scores(line, sources, "out"), scores(line, held_out, "in"), scores(line, held_out, "out")
            )
            for line in lines
        },
    )
