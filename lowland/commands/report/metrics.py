"""The rules that select a step and a draw, and the figures that a report can show of the selected run."""

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

from lowland.commands.report.records import Evaluation, Record
from lowland.utils.messages import InputError

Selector = Callable[[Record, list[Record]], Iterator[tuple[float, Evaluation]]]
"""Yields the evaluations of a run that may be selected, each with its merit. It also gets the trial's other runs."""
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


def _source(run: Record, trial: list[Record]) -> Iterator[tuple[float, Evaluation]]:
    for step, evaluation in run.evaluations.items():
        yield (_mean(evaluation.val.values()) if evaluation.val else step), evaluation


def _cross_domain(run: Record, trial: list[Record]) -> Iterator[tuple[float, Evaluation]]:
    extra = {other.held_out: other.evaluations for other in trial if other.draw == run.draw}
    for step, evaluation in run.evaluations.items():
        also_held_out = {name: extra.get(tuple(sorted((*run.held_out, name))), {}) for name in evaluation.val}
        if run.held_out and all(step in evaluations for evaluations in also_held_out.values()):
            yield _mean(evaluations[step].test[name] for name, evaluations in also_held_out.items()), evaluation


def _oracle(run: Record, trial: list[Record]) -> Iterator[tuple[float, Evaluation]]:
    if not run.held_out:  # the best test score of any step, as USB and TorchSSL report
        yield from ((fmean(each.test.values()), each) for each in run.evaluations.values() if each.test)
    elif run.evaluations and (last := run.evaluations[max(run.evaluations)]).oracle:
        yield _mean(last.oracle.values()), last


def _mean(scores: Iterable[float]) -> float:
    """Averages as the training loop does, so that both break a tie alike."""
    listed = list(scores)
    return sum(listed) / len(listed)


SELECTORS: dict[str, Selector] = {"source": _source, "cross-domain": _cross_domain, "oracle": _oracle}
DESCRIPTIONS = {
    "source": "selected on validation images of the training data, or the last step where there are none",
    "cross-domain": "selected by holding out each source domain in turn",
    "oracle": "oracle selection, which looks at the test data",
}


def select(rule: str, trial: list[Record], held_out: tuple[str, ...]) -> tuple[Record, Evaluation] | None:
    """Picks the best run and evaluation. Ties go to the first draw and the earliest step."""
    finished = sorted((run for run in trial if run.finished), key=lambda run: run.draw)
    runs = [run for run in finished if run.held_out == held_out]
    candidates = [(run, merit, evaluation) for run in runs for merit, evaluation in SELECTORS[rule](run, finished)]
    if not candidates:
        return None
    run, _, evaluation = max(candidates, key=lambda candidate: candidate[1])
    return run, evaluation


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
