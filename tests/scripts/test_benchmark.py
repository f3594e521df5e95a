"""The benchmark runs, and counts the arithmetic that the manual says each form saves. No test looks at a clock."""

import re
import subprocess
import sys

import pytest
import torch

from scripts import gpu_check
from scripts.benchmark import contender
from scripts.benchmark.__main__ import METHODS
from scripts.gpu_accuracy import check_accuracy
from tests.helpers import ROOT, tiny
from tests.recorder import RecordedGraphs, use_recorder


@pytest.mark.parametrize(("task", "method"), [(task, method) for task in METHODS for method in METHODS[task]])
def test_our_step_takes_no_more_arithmetic_than_its_baseline_and_each_cheaper_form_less(task, method, monkeypatch):
    monkeypatch.setattr(contender, "SHORTEST_SAMPLE", 1e-3)
    monkeypatch.setattr(contender, "LOADED_BATCHES", 2)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    baseline, cheaper = METHODS[task][method]
    task = "ssl" if task == "fast" else task

    def flops(form, plain=None):
        entrant = contender.Contender(tiny(task, method, "model.name=wrn-10-2", "batch_size=8", *form.split()), plain)
        entrant.time()
        footprint = entrant.footprint()
        assert footprint.tensor_bytes > 0
        return footprint.flops

    ours = [flops(form) for form in ["", *cheaper]]
    assert ours == sorted(set(ours), reverse=True)
    assert ours[0] <= flops("", baseline)


def test_it_counts_all_reduces_and_what_a_replay_leaves_to_the_host(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    eager = contender.Contender(tiny("ssl", "fixmatch+iam"), None)
    assert eager.operations() > 300
    assert eager.all_reduces() == 2
    use_recorder(monkeypatch)
    captured = contender.Contender(tiny("ssl", "fixmatch+iam", "cuda_graph=true"), None)
    assert captured.form() == "fp32, 1 graphs"
    captured.runner.replays = dict.fromkeys(captured.runner.replays, int)  # a real one dispatches nothing
    assert captured.operations() < 15


@pytest.mark.slow
def test_the_gpu_check_tells_a_good_graph_from_a_bad_one(monkeypatch):
    run = f"{gpu_check.COMPARED[0]} batch_size=2"
    assert gpu_check.against_eager(run) == "skipped: no CUDA device"
    use_recorder(monkeypatch)
    assert gpu_check.against_eager(run).startswith("ok: 1 graphs, 0.0e+00")
    assert gpu_check.against_eager(run, spoil=True).startswith("ok: 0 graphs, 0.0e+00")

    class RightOnce(RecordedGraphs):
        def capture(self, work, draws):
            replay = super().capture(work, draws)
            return lambda step: replay(1)

    use_recorder(monkeypatch, RightOnce)
    assert gpu_check.against_eager(run).startswith("FAILED")


@pytest.mark.slow
@pytest.mark.parametrize("run", gpu_check.COMPARED)
def test_each_of_its_runs_replays(run, monkeypatch):
    use_recorder(monkeypatch)
    assert gpu_check.against_eager(run).startswith("ok")


@pytest.mark.slow
def test_the_whole_gpu_check_runs_without_a_gpu():
    command = [sys.executable, "-m", "scripts.gpu_check"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert report.count("fp32, 0 graphs") + report.count("bf16, 0 graphs") == len(gpu_check.TIMED)


@pytest.mark.slow
def test_the_accuracy_check_prints_both_curves_and_fails_with_a_run(capsys):
    assert check_accuracy("digits", []) == 0
    report = capsys.readouterr().out
    assert re.search(r"\| fixmatch\+iam( \| \d+\.\d){3} \|", report)
    assert check_accuracy("digits", ["optimizer.lr=1e30"]) == 1
    assert "- fixmatch+iam: FAILED, since it did not finish" in capsys.readouterr().out
