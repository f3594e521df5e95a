"""Runs that are killed, signalled, starved of disk or started twice."""

import errno
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import lowland
from lowland.commands.cli import main
from tests.helpers import PLAIN, board_of, fail_before, log_of, same_bits, slow_but, tiny, weights_of

FORK = multiprocessing.get_context("fork")  # which spares each life of a run its imports
LONG = ("steps=100000", "evaluate_every=100000", "checkpoint_every=1000")


def start(*arguments):
    process = FORK.Process(target=lambda: sys.exit(main(["train", *map(str, arguments)])))
    process.start()
    return process


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def logged_steps(run):
    try:
        return (run / "metrics.jsonl").read_text().count("\n")
    except FileNotFoundError:  # a run with no checkpoint yet deletes its log when it starts again
        return 0


def saved_step(run):
    return torch.load(run / "checkpoint.pt")["done"]


def children_of(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("task", slow_but(["ssl", "domaingen"], "ssl"))
def test_kills_at_random_moments_change_no_bit(task, kills, tmp_path, monkeypatch):
    arguments = tiny(
        task, "fixmatch+iam+sft", f"steps={8 * kills}", "log_every=2", "evaluate_every=12", "checkpoint_every=3"
    )
    whole, broken, chance, torn_saves = tmp_path / "whole", tmp_path / "broken", random.Random(0), 0
    lowland.train(*arguments, out=whole)
    partial = broken / "checkpoint.pt.partial"
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: time.sleep(0.05 * partial.exists()) or fsync(file))  # a slow disk
    for life in range(kills):
        process = start(*arguments, "--out", broken)
        wait_until(lambda: logged_steps(broken) > 2 * life)  # noqa: B023
        if life % 2:
            partial.unlink(missing_ok=True)
            wait_until(lambda: partial.exists() or not process.is_alive())  # noqa: B023
        else:
            time.sleep(chance.uniform(0, 0.1))
        process.kill(), process.join()
        torn_saves += partial.exists()
    assert torn_saves
    assert not (broken / "result.json").exists()
    print(f"{task}: {kills} kills, {torn_saves} during a save")

    lowland.train(*arguments, out=broken)
    assert (whole / "model.safetensors").read_bytes() == (broken / "model.safetensors").read_bytes()
    ends = [torch.load(run / "checkpoint.pt")["step"] for run in (whole, broken)]
    assert all(same_bits(ends[0][name]["weights"], ends[1][name]["weights"]) for name in ("model", "refiner"))
    assert log_of(whole) == log_of(broken)
    assert [event.step for event in board_of(broken).Scalars("loss/total")] == [line["step"] for line in log_of(whole)]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"])
def test_a_signal_to_the_whole_job_saves_and_exits(name, tmp_path, capfd):
    process = start(*tiny("domaingen", "erm", *LONG, "workers=1"), "--out", tmp_path)
    wait_until(lambda: logged_steps(tmp_path) > 2)
    for pid in [*children_of(process.pid), process.pid]:
        os.kill(pid, getattr(signal, name))
    process.join(60)
    assert process.exitcode == 1
    assert f"Stopped at step {saved_step(tmp_path)}, and saved" in capfd.readouterr().err
    assert saved_step(tmp_path) == logged_steps(tmp_path)


def test_a_signal_in_a_runs_last_moments_still_stops_its_sweep(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lowland.run.folder.tracking.FolderJournal.confusions", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    assert "Stopped" in cli("sweep", *tiny("ssl", "erm"), "--seeds", 2, "--out", tmp_path, code=1).err
    assert len(list(tmp_path.rglob("result.json"))) == len(list(tmp_path.rglob("config.yaml"))) == 1


def test_a_second_writer_is_refused_and_a_killed_one_leaves_no_lock(refusal, tmp_path):
    arguments = (*tiny("domaingen", "erm", *LONG, "workers=1"), "--out", tmp_path)
    first = start(*arguments)
    try:
        wait_until(lambda: logged_steps(tmp_path) > 2)
        assert "Another process is training" in refusal("train", *arguments)
    finally:
        os.kill(first.pid, signal.SIGKILL)
        wait_until(lambda: not first.is_alive())
    assert "another recipe" in refusal("train", *arguments, "seed=1")  # which is only found out under the lock


def test_a_dead_loader_worker_ends_the_run_with_a_message(tmp_path, capfd):
    process = start(*tiny("domaingen", "erm", *LONG, "workers=1"), "--out", tmp_path)
    wait_until(lambda: logged_steps(tmp_path) > 2)
    os.kill(children_of(process.pid)[-1], signal.SIGKILL)
    process.join(60)
    assert process.exitcode == 1
    assert "error: A loader worker died" in capfd.readouterr().err


@pytest.mark.parametrize("error", [ConnectionResetError, EOFError])
def test_so_does_one_that_dies_while_handing_a_batch_over(error, cli, tmp_path, monkeypatch):
    def receive(*_, **__):
        raise error

    monkeypatch.setattr("multiprocessing.reduction.recv_handle", receive)
    arguments = tiny("domaingen", "erm", "workers=1")
    assert "A loader worker died" in cli("train", *arguments, "--out", tmp_path, code=1).err


def test_running_out_of_memory_suggests_micro_batches_and_they_resume_the_run(cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fail_before(3, torch.OutOfMemoryError(), patch)
        assert "With micro_batch=2" in cli("train", *tiny("ssl", "erm"), "--out", tmp_path, code=1).err
    assert "Resuming at step 2" in cli("train", *tiny("ssl", "erm"), "micro_batch=2", "--out", tmp_path).err


def test_a_full_disk_leaves_the_previous_checkpoint_usable(cli, tmp_path, monkeypatch):
    arguments, fsync = ("train", *tiny("ssl", "erm"), "--out", tmp_path), os.fsync

    def full_at_the_second_save(descriptor):
        if (tmp_path / "checkpoint.pt.partial").exists() and logged_steps(tmp_path) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_at_the_second_save)
        assert "No space left on device" in cli(*arguments, code=1).err
    assert not list(tmp_path.glob("*.partial"))
    assert "Resuming at step 2" in cli(*arguments).err


@pytest.mark.parametrize("damage", ["cut short", "one bit"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, cli, refusal, tmp_path, monkeypatch):
    def spoil(path):
        content = bytearray(path.read_bytes())
        weights = torch.load(path)["step"]["model"]["weights"]["7.weight"].numpy().tobytes()
        content[content.index(weights)] ^= 1
        path.write_bytes(content if damage == "one bit" else content[:1000])

    arguments = ("train", *tiny("ssl", "erm", "steps=6"), "--out")
    cli(*arguments, tmp_path / "whole")
    for name in ("one", "both"):
        with monkeypatch.context() as patch:
            fail_before(5, KeyboardInterrupt(), patch)
            cli(*arguments, tmp_path / name, code=1)
        spoil(tmp_path / name / "checkpoint.pt")
    printed = cli(*arguments, tmp_path / "one").err
    assert "is damaged" in printed
    assert "Resuming at step 2" in printed
    assert same_bits(weights_of(tmp_path / "whole"), weights_of(tmp_path / "one"))
    assert log_of(tmp_path / "whole") == log_of(tmp_path / "one")
    spoil(tmp_path / "both" / "checkpoint.previous.pt")
    assert "No checkpoint is whole" in refusal(*arguments, tmp_path / "both")


def start_team(*arguments):
    command = [sys.executable, "-m", "lowland", "train", *map(str, arguments), "--nproc=2"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop",
    [lambda pid: os.kill(pid, signal.SIGTERM), lambda pid: os.killpg(pid, signal.SIGINT)],
    ids=["kill", "ctrl-c"],
)
def test_a_stopped_team_saves_and_one_process_goes_on_from_there(stop, tmp_path):
    arguments = tiny(
        "ssl", "fixmatch+iam", PLAIN, "steps=60", "optimizer.lr=0.01", "evaluate_every=60", "checkpoint_every=60"
    )
    distributed = start_team(*arguments, "--out", tmp_path / "broken")
    wait_until(lambda: logged_steps(tmp_path / "broken") > 2)
    stop(distributed.pid)
    printed = distributed.communicate(timeout=60)[1]
    assert distributed.returncode == 1
    assert printed.splitlines()[3:] == [
        f"Stopped at step {saved_step(tmp_path / 'broken')}, and saved. The same command goes on from there."
    ]
    for name in ("broken", "whole"):
        lowland.train(*arguments, out=tmp_path / name)
    torch.testing.assert_close(weights_of(tmp_path / "broken"), weights_of(tmp_path / "whole"), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_dead_process_ends_the_team_with_a_message(tmp_path):
    distributed = start_team(*tiny("ssl", "erm", *LONG), "--out", tmp_path)
    wait_until(lambda: logged_steps(tmp_path) > 2)
    os.kill(max(children_of(distributed.pid)), signal.SIGKILL)
    printed = distributed.communicate(timeout=90)[1]
    assert distributed.returncode == 1
    assert printed.splitlines()[3:] == [
        "error: Process 1 was killed by SIGKILL. The same command goes on from the last checkpoint."
    ]
