import signal
from pathlib import Path

import pytest

from lowland.common.utils.errors import Stopped
from lowland.sweep.runners import share_of_machine
from lowland.sweep.slurm import Task, sbatch_options
from tests.helpers import TINY


def test_runs_side_by_side_and_a_failed_one_is_listed_at_the_end(cli, tmp_path):
    printed = cli(
        "sweep", "ssl/digits", *TINY, "method=erm", "optimizer.lr=1e38,0.1", "--jobs", 2, "--out", tmp_path, code=1
    )
    summary, failure = printed.err.splitlines()[-2:]
    assert summary == "error: 1 of 2 runs failed:"
    assert "stopped being finite" in failure
    assert len(list(tmp_path.rglob("result.json"))) == 1
    assert len(list(tmp_path.rglob("train.log"))) == 2


@pytest.mark.parametrize(
    ("nproc", "expected"), [(1, ["4", "5", "6", "7", "4"]), (2, ["4,5", "6,7", "4,5", "6,7", "4,5"])]
)
def test_slots_take_the_visible_gpus_in_turn(nproc, expected, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [share_of_machine(slot, 5, nproc)["CUDA_VISIBLE_DEVICES"] for slot in range(5)] == expected


def test_slurm_is_asked_for_a_gpu_a_process_unless_the_user_asks_otherwise():
    assert sbatch_options({"time": "2:00:00"}, 4, has_gpus=True) == {
        "time": "2:00:00",
        "cpus-per-task": "32",
        "gres": "gpu:4",
    }
    assert "gres" not in sbatch_options({"gpus_per_node": "a100:4"}, 4, has_gpus=True)
    assert sbatch_options({"cpus_per_task": "3"}, 2, has_gpus=False) == {"time": "1-00:00:00", "cpus-per-task": "3"}


@pytest.mark.parametrize(("stopped_by", "passed_on"), [(signal.SIGUSR2, [signal.SIGUSR2]), (signal.SIGTERM, [])])
def test_a_saved_run_is_requeued_after_the_warning_but_not_after_scancel(stopped_by, passed_on, monkeypatch):
    def run(*_):
        raise Stopped("saved", stopped_by)

    raised = []
    monkeypatch.setattr("lowland.sweep.slurm.run", run)
    monkeypatch.setattr(signal, "raise_signal", raised.append)
    task = Task(None, Path("run"), 1)
    with pytest.raises(Stopped):
        task()
    assert raised == passed_on
    assert task.checkpoint().function is task


def test_slurm_without_a_cluster_is_refused_before_anything_is_written(refusal, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs sbatch" in refusal("sweep", "ssl/digits", "--slurm", "partition=gpu", "--out", tmp_path / "runs")
    assert not (tmp_path / "runs").exists()
