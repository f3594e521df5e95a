"""Ranks from each launcher, and a job that says why it cannot go on."""

import json
import os
import subprocess
import sys

import pytest
import torch

from lowland.data.loading import prefetch
from lowland.utils.launcher import launched_ranks
from lowland.utils.messages import TrainingError
from tests.helpers import CPU, free_port, tiny

MEETING = "MASTER_ADDR=127.0.0.1 MASTER_PORT=1"


@pytest.fixture
def environment(monkeypatch):
    return lambda text: [monkeypatch.setenv(*pair.split("=")) for pair in text.split()]


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("LOCAL_RANK=1", None),
        (f"SLURM_NTASKS=4 SLURM_PROCID=0 {MEETING}", None),
        ("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", None),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 WORLD_SIZE=1", None),
        (f"RANK=1 WORLD_SIZE=2 {MEETING}", (1, 2, 0, 1)),
        (f"SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1 {MEETING}", (3, 4, 1, 2)),
        (f"SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 {MEETING}", (5, 8, 1, 2)),
        (f"SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMI_SIZE=4 PMI_RANK=3 MPI_LOCALRANKID=3 {MEETING}", (3, 4, 3, 4)),
        (f"OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=2 {MEETING}", (2, 3, 2, 3)),
    ],
)
def test_the_ranks_are_those_of_the_innermost_launcher(variables, ranks, environment):
    environment(variables)
    assert launched_ranks() == ranks


@pytest.mark.parametrize(
    ("variables", "options", "cause"),
    [
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1", [], "MASTER_ADDR"),
        (f"RANK=0 WORLD_SIZE=2 {MEETING}", ["--nproc", 2], "each train alone"),
    ],
)
def test_processes_that_cannot_meet_do_not_each_train_alone(variables, options, cause, environment, refusal, tmp_path):
    environment(variables)
    assert cause in refusal("train", *tiny("ssl", "erm"), *options, "--out", tmp_path)


def test_pods_with_no_local_rank_train_one_run(tmp_path):
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "lowland", "train", *tiny("ssl", "erm"), "--out"]
    pods = [subprocess.Popen([*command, tmp_path / rank], env=os.environ | meeting | {"RANK": rank}) for rank in "01"]
    assert [pod.wait(120) for pod in pods] == [0, 0]
    assert json.loads((tmp_path / "0/result.json").read_text())["processes"] == 2


def test_a_full_shared_memory_is_named(monkeypatch):
    def full(*_):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    with pytest.raises(TrainingError, match="/dev/shm"):
        next(prefetch(lambda key: (key, [torch.zeros(3)]), range(2), CPU, workers=1))
