"""The figures that a report can show of a selected run."""

from statistics import fmean

from lowland.common.utils.errors import InputError
from lowland.report.records import Evaluation, Record

ACCURACIES = {"accuracy": "test", "val_accuracy": "val"}
"""With the images that each is taken on."""
CROSS_VALIDATED = "cross_validated"


def figure_of(metric: str, run: Record, evaluation: Evaluation) -> float | None:
    if metric in ACCURACIES:
        scores = getattr(evaluation, ACCURACIES[metric])
        return fmean(scores.values()) if scores else None
    if metric == CROSS_VALIDATED:
        return run.cross_validated
    if metric == "minutes":
        return run.minutes
    return run.measures[metric]["value"] if metric in run.measures else None


def require_known(metric: str, records: list[Record]) -> None:
    """A measure must have been taken, and in every run alike."""
    known = dict.fromkeys(
        [*ACCURACIES, "minutes", CROSS_VALIDATED, *(name for run in records for name in run.measures)]
    )
    if metric not in known:
        raise InputError(
            f"No run has the --metric '{metric}'. Choose from: {', '.join(known)}. `lowland measure` adds more."
        )
    taken = [run.measures[metric] for run in records if metric in run.measures]
    for option in ("images", "probes"):
        if len(counts := sorted({measured[option] for measured in taken})) > 1:
            raise InputError(
                f"{metric} was measured on {counts[0]} {option} in some runs, and on {counts[1]} in others. "
                f"Measure them all with the same --{option}."
            )
