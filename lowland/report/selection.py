"""The rules that pick a step and a draw, for one trial and one held-out domain."""

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

from lowland.report.records import Evaluation, Record

Selector = Callable[[Record, list[Record]], Iterator[tuple[float, Evaluation]]]
"""Yields the evaluations of a run that may be selected, each with its merit. It also gets the trial's other runs."""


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
