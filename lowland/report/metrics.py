"""The figures that a report can show of a selected run."""

from statistics import fmean

from lowland.common.utils.errors import InputError
from lowland.report.records import Evaluation, Record

CROSS_VALIDATED, ERROR, BALANCED, WORST = "cross_validated", "error", "balanced_accuracy", "worst_domain"
PERCENTAGES = {
    "accuracy": "test accuracy",
    ERROR: "test error",
    BALANCED: "balanced test accuracy",
    WORST: "test accuracy of the worst domain",
    "val_accuracy": "validation accuracy",
    CROSS_VALIDATED: "cross-validated accuracy",
}
"""With what a caption calls each."""


def figure_of(metric: str, run: Record, evaluation: Evaluation) -> float | None:
    if metric in ("accuracy", ERROR, WORST, "val_accuracy"):
        if not (scores := (evaluation.val if metric == "val_accuracy" else evaluation.test).values()):
            return None
        return {ERROR: 1 - fmean(scores), WORST: min(scores)}.get(metric, fmean(scores))
    if metric == BALANCED:
        return evaluation.balanced
    if metric == CROSS_VALIDATED:
        return run.cross_validated
    if metric == "minutes":
        return run.minutes
    if metric == "pflops":
        return None if run.flops is None else run.flops / 1e15
    return run.measures[metric]["value"] if metric in run.measures else None


def require_known(metric: str, records: list[Record]) -> None:
    """A measure must have been taken, and in every run alike."""
    known = dict.fromkeys([*PERCENTAGES, "minutes", "pflops", *(name for run in records for name in run.measures)])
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
