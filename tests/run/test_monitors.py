import pytest
import torch

from lowland.common.objective import PseudoLabels
from lowland.common.step import PseudoLabelMonitor
from lowland.run.monitors import PenaltyMonitor
from lowland.utils.meter import Meter
from tests.helpers import CPU, make_step, tiny
from tests.inputs import write_images


def watched(guesses, weights):
    monitor, meter = PseudoLabelMonitor(torch.tensor([0, 1, 2, -1]), ["ant", "bee", "cat"], 1 / 3), Meter(CPU)
    monitor.observe(PseudoLabels(torch.tensor(guesses), torch.tensor(weights).float()), torch.arange(4), meter)
    return meter.read()


def test_accuracy_counts_the_accepted_images_whose_label_is_known_and_guesses_count_all():
    metrics = watched([0, 2, 2, 1], [1, 1, 0, 1])
    assert metrics["pseudo_labels/accepted"] == 0.75
    assert metrics["pseudo_labels/accuracy"] == 0.5
    assert metrics["pseudo_labels/classes"] == pytest.approx([1 / 3] * 3)
    assert metrics["pseudo_labels/guesses"] == [0.25, 0.25, 0.5]
    assert watched([0, 1, 2, 0], [0] * 4) == {"pseudo_labels/accepted": 0, "pseudo_labels/guesses": [0.5, 0.25, 0.25]}


def test_the_monitor_knows_hidden_labels_and_guesses_no_others(tmp_path):
    write_images(tmp_path / "parts", ["sound"], count=36), write_images(tmp_path / "parts", ["cracked"], count=4)
    keys = f"data.source={tmp_path / 'parts'}", "fixmatch.threshold=0"
    further = f"data.unlabeled={write_images(tmp_path / 'rest', ['other'])}"
    for own, known in ((["data.labels=4"], True), (["data.labels=null", further], False)):
        arguments = tiny("ssl", "fixmatch", *keys, *own)
        step, (batch,) = make_step(*arguments)
        step(batch, 0)
        assert ("pseudo_labels/accuracy" in step.meter.read()) == known
        assert step.monitor.commonest_share == 0.9


@pytest.mark.parametrize(
    ("penalty", "progress", "message"),
    [(0.009, 0.5, "too small"), (0.009, 0.4, ""), (0.011, 1, ""), (9, 0.1, ""), (11, 0.1, "11 times"), (0, 1, "")],
)
def test_a_penalty_that_is_out_of_scale_is_warned_of_once(penalty, progress, message, capsys):
    monitor = PenaltyMonitor(classes=10)
    for _ in range(2):
        monitor.check({"loss/iam": penalty, "loss/total": 1 + penalty}, progress)
    printed = capsys.readouterr().err
    assert message in printed
    assert printed.count("IAM's penalty") == bool(message)


@pytest.mark.parametrize(("loss", "warned"), [(3e-4, False), (0.09, False), (0.11, True)])
def test_labels_that_are_fitted_are_not_swamped(loss, warned, capsys):
    PenaltyMonitor(classes=10).check({"loss/iam": 40 * loss, "loss/total": 41 * loss}, 0.5)
    assert ("40 times" in capsys.readouterr().err) == warned


@pytest.mark.parametrize(
    ("labeled", "penalty", "progress", "warned"),
    [(2.29, 5, 0.5, True), (2.29, 5, 0.4, False), (2.0, 5, 1, False), (2.29, 0.02, 1, False)],
)
def test_a_penalty_that_keeps_the_labels_at_chance_is_warned_of(labeled, penalty, progress, warned, capsys):
    metrics = {"loss/labeled": labeled, "loss/iam": penalty, "loss/total": labeled + penalty}
    PenaltyMonitor(classes=10).check(metrics, progress)
    assert ("swamp" in capsys.readouterr().err) == warned


@pytest.mark.parametrize(("shortfall", "warned"), [(0.9, False), (0, True)])
def test_a_radius_that_is_still_rising_is_not_called_too_small(shortfall, warned, capsys):
    metrics = {"loss/iam": 0.002, "loss/total": 1, "inconsistency/shortfall": shortfall, "inconsistency/rho": 0.03}
    PenaltyMonitor(classes=10).check(metrics, 1)
    assert ("Raise iam.beta" in capsys.readouterr().err) == warned


def test_a_run_whose_radius_is_still_rising_does_not_warn(cli, tmp_path):
    assert "too small" not in cli("train", *tiny("ssl", "iam", "iam.rho=auto"), "--out", tmp_path).err


def test_a_run_warns_of_its_penalty(cli, tmp_path):
    assert "or set iam.rho=auto" in cli("train", *tiny("ssl", "iam", "iam.rho=1e-3"), "--out", tmp_path).err


def test_a_capped_penalty_is_neither_too_small_nor_too_large(capsys):
    metrics = {"loss/iam": 0.005, "loss/labeled": 2.3, "loss/total": 2.305, "inconsistency/beta": 0.2}
    PenaltyMonitor(classes=10).check(metrics, 1)
    assert capsys.readouterr().err == ""
