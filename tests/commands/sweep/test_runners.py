import os
import pickle
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lowland
from lowland.commands.sweep.runners import Run, share_of_machine
from lowland.commands.sweep.slurm import SlurmJob, has_gpus, sbatch_options
from lowland.utils.messages import InputError, Stopped
from tests.helpers import TINY, log_of, same_bits, tiny, weights_of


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


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Stand-ins for Slurm's commands. `sbatch` only keeps the script, and `scontrol` shows the file `job`."""
    (folder := tmp_path / "slurm").mkdir()
    scripts = {
        "sbatch": f'cp "$1" {folder}/script; echo Submitted batch job 7',
        "srun": 'while [ "$1" != "${1#--}" ]; do case $1 in --output|--error) shift;; esac; shift; done; exec "$@"',
        "sinfo": """case "$*" in *--partition*) echo "big gpu:4";; *) printf "cpu* (null)\nbig gpu:4\n";; esac""",
        "squeue": "true",
        "scontrol": f'if [ "$1" = show ]; then cat {folder}/job; else echo "$@" >> {folder}/calls; fi',
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


def test_only_the_partition_that_is_used_decides_whether_to_ask_for_a_gpu(slurm):
    assert (has_gpus(None), has_gpus("big")) == (False, True)


@pytest.mark.parametrize(
    ("stopped_by", "job", "requeued"),
    [
        (signal.SIGUSR2, "JobState=RUNNING", True),
        (signal.SIGTERM, "JobState=COMPLETING PreemptTime=2026-01-01T10:00:00", True),
        (signal.SIGTERM, "JobState=COMPLETING PreemptTime=None", False),
        (signal.SIGTERM, "JobState=CANCELLED", False),
        (signal.SIGINT, "JobState=RUNNING", False),
    ],
)
def test_a_saved_run_is_requeued_after_a_warning_but_not_after_scancel(stopped_by, job, requeued, slurm, monkeypatch):
    def run(*_):
        raise Stopped("saved", stopped_by)

    raised = []
    (slurm / "job").write_text(job)
    monkeypatch.setattr("lowland.commands.sweep.runners.run", run)
    monkeypatch.setattr(signal, "raise_signal", raised.append)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(Stopped):
        SlurmJob([Run(Path("run"), None)], 1)()
    assert raised == [signal.SIGUSR2] * requeued


@pytest.mark.slow
def test_a_preempted_run_is_saved_and_requeued_and_ends_on_the_same_bits(slurm, cli, tmp_path):
    keys = tiny("ssl", "fixmatch", "steps=150", "log_every=10", "evaluate_every=150", "checkpoint_every=1000")
    cli("sweep", *keys, "--out", tmp_path / "runs", "--slurm", code=1)  # the stand-in has not run it
    (run,) = (path.parent for path in (tmp_path / "runs").rglob("plan.json"))
    (slurm / "job").write_text("JobState=RUNNING PreemptTime=2026-01-01T10:00:00")
    environment = os.environ | {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    with subprocess.Popen(["bash", slurm / "script"], env=environment, start_new_session=True) as job:
        while job.poll() is None and not (run / "metrics.jsonl").exists():
            time.sleep(0.01)
        (task,) = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split() or [job.pid]
        os.kill(int(task), signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            job.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    assert (slurm / "calls").read_text() == "requeue 7\n"
    assert 0 < torch.load(run / "checkpoint.pt")["done"] < 150
    subprocess.run(["bash", slurm / "script"], env=environment | {"SLURM_RESTART_COUNT": "1"}, check=True)
    unbroken = lowland.train(*keys, out=tmp_path / "unbroken").path
    assert same_bits(weights_of(run), weights_of(unbroken))
    assert log_of(run) == log_of(unbroken)


def test_slurm_without_a_cluster_is_refused_before_anything_is_written(refusal, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs sbatch" in refusal("sweep", "ssl/digits", "--slurm", "partition=gpu", "--out", tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_a_slurm_option_cannot_add_a_line_to_the_script():
    with pytest.raises(InputError, match="line break"):
        sbatch_options({"comment": "first\nsecond"}, 1, has_gpus=False)


def test_runs_in_the_queue_are_not_submitted_again_and_an_array_keeps_to_its_limit(slurm, cli, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    def submitted(seeds):
        (slurm / "script").write_text("")
        cli("sweep", *tiny("ssl", "erm"), "--seeds", seeds, "--out", tmp_path / "runs", "--slurm", code=1)
        return (slurm / "script").read_text()

    monkeypatch.setattr("lowland.commands.sweep.slurm.time", SimpleNamespace(sleep=interrupt))
    (slurm / "job").write_text("MaxArraySize            = 4\n")
    (slurm / "squeue").write_text("#!/bin/sh\necho 7_0 pending\n")
    assert re.search(r"--array=0-2\b.*srun .*--cpus-per-task=1", submitted(7), re.DOTALL)
    tasks = [pickle.loads(path.read_bytes()).function for path in tmp_path.glob("runs/slurm/7_*submitted.pkl")]
    assert sorted(run.recipe.settings.seed for task in tasks for run in task.runs) == list(range(7))
    assert (submitted(7), "--array=0-1%" in submitted(9)) == ("", True)
    (slurm / "squeue").write_text("#!/bin/sh\n")
    assert "--array=0-2%" in submitted(7)
