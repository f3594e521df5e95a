"""The verdict on made-up logs, and its way into a run's result and its reports."""

import json

import pytest

import lowland
from lowland.common.objective import PseudoLabels
from lowland.common.step import PseudoLabelMonitor
from lowland.run.monitors import CollapseMonitor
from tests.helpers import fail_before, rows_of, tiny


def line(accepted, top, guessed=0.1, accuracy=None, predicted=None, classes=10):
    """Class 0 has the share `top` of the accepted pseudo-labels, `guessed` of all, and `predicted` of the test set."""

    def shares(first):
        return None if first is None else [first] + [(1 - first) / (classes - 1)] * (classes - 1)

    own = {"accepted": accepted, "classes": shares(top), "guesses": shares(guessed), "accuracy": accuracy}
    metrics = {f"pseudo_labels/{name}": value for name, value in own.items()} | {"predictions/test": shares(predicted)}
    return {name: value for name, value in metrics.items() if value is not None}


def verdicts(lines, commonest=0.1, steps=6000, images=448):
    """Each line is read by a monitor that has resumed from the one before."""
    found, state = [], None
    for done, metrics in lines.items():
        classes = [f"c{index}" for index in range(len(metrics["pseudo_labels/guesses"]))]
        monitor = CollapseMonitor(classes, commonest, steps, images)
        if state:
            monitor.load_state_dict(state)
        monitor.check(metrics, done)
        state = monitor.state_dict()
        found.append(monitor.collapsed)
    return found


@pytest.mark.parametrize("accuracy", [None, 0.3, 0.95])
@pytest.mark.parametrize("guessed", [0.12, 0.5])
@pytest.mark.parametrize("steps", [6000, 2**20])
def test_losing_one_class_after_another_is_a_collapse_however_few_are_accepted(accuracy, guessed, steps, capsys):
    lines = {2000: line(0.3, 0.15), 3500: line(0.15, 0.45), 5000: line(0.07, 1, guessed, accuracy)}
    assert verdicts(lines, steps=steps) == [False, False, True]
    assert "7% of the unlabeled images are accepted, and 100% of those as 'c0'" in capsys.readouterr().err


def test_accepting_nothing_is_no_recovery_and_regaining_the_classes_is():
    lines = {1000: line(0.3, 0.15), 2000: line(0.07, 1), 3000: line(0, None), 4000: line(0.4, 0.2)}
    assert verdicts(lines) == [False, True, True, False]


def test_one_class_alone_is_a_slow_start_until_late_in_a_long_run():
    assert verdicts(dict.fromkeys((128, 2000, 3000), line(0.04, 1))) == [False, False, True]
    assert verdicts({300: line(0.04, 1)}, steps=300) == [False]


@pytest.mark.parametrize("evidence", [{"accuracy": 0.1}, {"predicted": 1}])
def test_accepting_everything_as_one_class_is_a_collapse_but_not_at_the_start(evidence):
    assert verdicts(dict.fromkeys((128, 1024), line(0.99, 1, 1, **evidence))) == [False, True]


@pytest.mark.parametrize(("commonest", "evidence"), [(0.97, {"accuracy": 0.99}), (0.5, {"predicted": 0.55}), (0.5, {})])
def test_a_pool_that_is_uneven_is_no_collapse(commonest, evidence, capsys):
    lines = {1000: line(0.5, 0.7, 0.6, classes=2), 6000: line(0.95, 0.99, 0.97, classes=2, **evidence)}
    assert verdicts(lines, commonest) == [False, False]
    assert capsys.readouterr().err == ""


def test_one_small_batch_decides_nothing():
    assert verdicts({5999: line(0.5, 0.1), 6000: line(0.25, 1, 0.25, 0)}, images=8) == [False, False]


@pytest.mark.parametrize(("done", "warnings"), [(10, 0), (60, 1)])
def test_accepting_nothing_is_warned_of_once_and_only_late(done, warnings, capsys):
    monitor = CollapseMonitor(["a", "b"], 0.5, 100, 448)
    for step in (done, done + 1):
        monitor.check(line(0, None, classes=2), step)
    assert capsys.readouterr().err.count("No pseudo-label") == warnings


def collapse_in(steps, monkeypatch):
    """Shows the monitor one class in these steps, and the true classes in all others."""
    observe, taken = PseudoLabelMonitor.observe, iter(range(100))

    def shown(monitor, guessed, rows, meter):
        classes = monitor.hidden_labels[rows] * (next(taken) not in steps)
        observe(monitor, PseudoLabels(classes, guessed.weights * 0 + 1), rows, meter)

    monkeypatch.setattr(PseudoLabelMonitor, "observe", shown)


RUN = tiny("ssl", "fixmatch", "data.unlabeled_ratio=250")


def test_a_run_that_recovers_warns_once_and_does_not_end_collapsed(cli, tmp_path, monkeypatch):
    collapse_in({1, 2}, monkeypatch)
    printed = cli("train", *RUN, "--out", tmp_path)
    assert printed.err.count("collapsed") == 1
    assert "collapsed" not in printed.out + cli("report", tmp_path).out


def test_a_collapsed_run_says_so_after_a_resume_and_in_every_report(cli, tmp_path, monkeypatch):
    collapse_in({1, 2, 3}, monkeypatch)
    with monkeypatch.context() as patch:
        fail_before(2, KeyboardInterrupt(), patch)
        cli("train", *RUN, "--out", tmp_path / "0", code=1)
    assert "collapsed" in cli("train", *RUN, "--out", tmp_path / "0").out
    (tmp_path / "0/result.json").unlink()
    assert lowland.train(*RUN, out=tmp_path / "0").collapsed
    assert json.loads((tmp_path / "0/result.json").read_text())["collapsed"] is True
    assert not lowland.train(*RUN, "seed=1", out=tmp_path / "1").collapsed

    for options in (["text"], ["markdown"], ["latex"], ["text", "--columns", "data.labels"]):
        assert cli("report", tmp_path, "--format", *options).out.count("(collapsed)") == 2
    (as_json,), (as_csv,) = (
        read(cli("report", tmp_path, "--format", form).out) for read, form in ((json.loads, "json"), (rows_of, "csv"))
    )
    assert (as_json["runs"], as_json["collapsed"], as_csv["collapsed"]) == (2, 1, "1")
