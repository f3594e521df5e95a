"""A cut, damaged or edited file is named, and costs no more than it held."""

import errno
import json
import os
import shutil
import sys

import pytest

import lowland
from tests.helpers import fail_before, log_of, same_bits, tiny, weights_of
from tests.inputs import write_images

ARGUMENTS = tiny("ssl", "erm", "model.name=test_resnet", "steps=6")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return lowland.train(*ARGUMENTS, out=tmp_path_factory.mktemp("whole"))


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole.path, tmp_path / "run")


def cut(path, share=0.5):
    os.truncate(path, int(share * path.stat().st_size))


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut, flip])
def test_damaged_weights_never_predict_and_come_back_from_the_checkpoint(damage, run, whole, refusal):
    damage(run / "model.safetensors")
    assert "model.safetensors is damaged" in refusal("evaluate", run)
    (run / "result.json").unlink()
    lowland.train(*ARGUMENTS, out=run)
    assert same_bits(weights_of(run), weights_of(whole.path))


@pytest.mark.parametrize("name", ["split.json", "result.json"])
@pytest.mark.parametrize("damage", [cut, lambda path: path.write_text('{"format": 1}')])
def test_any_other_damaged_file_is_named(name, damage, run, cli, refusal):
    damage(run / name)
    assert name in refusal("report", run)
    if name == "result.json":
        assert "is made again" in cli("train", *ARGUMENTS, "--out", run).err
        cli("report", run)
    else:
        assert "To finish" not in (said := refusal("train", *ARGUMENTS, "--out", run))
        assert name in said


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_cut_log_never_passes_an_early_step_off_as_the_result(share, run, cli):
    cut(run / "metrics.jsonl", share)
    printed = cli("report", run, "--format", "json")
    assert [(cell["mean"], cell["complete"]) for cell in json.loads(printed.out)] == [(None, False)]
    assert "metrics.jsonl" in printed.err


def test_a_damaged_line_costs_that_line(run, whole, cli):
    first, _, *rest = (run / "metrics.jsonl").read_bytes().split(b"\n")
    (run / "metrics.jsonl").write_bytes(b"\n".join([first, b"\xff\0", *rest]))
    printed = cli("report", run, "--format", "json")
    assert json.loads(printed.out)[0]["mean"] == whole.accuracy
    assert "metrics.jsonl" in printed.err


def test_a_run_resumes_over_cut_logs(whole, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        fail_before(5, KeyboardInterrupt(), patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*ARGUMENTS, out=tmp_path)
    for path in (tmp_path / "metrics.jsonl", *tmp_path.glob("events*")):
        cut(path, 0.3)
    assert lowland.train(*ARGUMENTS, out=tmp_path).accuracy == whole.accuracy
    assert log_of(tmp_path) == [line for line in log_of(whole.path) if line["step"] in (1, 5, 6)]


@pytest.mark.parametrize("command", ["export --format timm --out", "evaluate --html"])
def test_a_full_disk_leaves_nothing_half_written(command, whole, refusal, monkeypatch, tmp_path):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    name, *options = command.split()
    assert "No space left" in refusal(name, whole.path, *options, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_place_that_cannot_be_looked_up_is_named(whole, refusal, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = ["train", *ARGUMENTS, "--out"], ["sweep", *ARGUMENTS, "--out"], ["report"], ["predict", whole.path]
    for command in (*commands, ["export", whole.path, "--format", "timm", "--out"], ["evaluate", whole.path, "--html"]):
        assert "results-results" in refusal(*command, "results-" * 40)
    (tmp_path / "runs").touch()
    assert "Cannot save the augmented samples" in cli("check", *ARGUMENTS).err


@pytest.mark.parametrize(
    "keys",
    [["model.name=edited:build"], ["method=mine", "parts.mine=edited:Mine"], ["method=sft", "sft.model=edited:build"]],
)
def test_edited_code_is_not_passed_off_as_the_code_that_ran(keys, cli, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    code = "from tests.helpers import plain_net\nfrom tests.parts import L2\nclass Mine(L2): pass\n"
    (tmp_path / "edited.py").write_text(code + "def build(*arguments): return plain_net(*arguments)\n")
    arguments = *tiny("ssl", "erm", *keys), "--out", "runs"
    for command in ("sweep", "sweep"):
        assert "has changed" not in cli(command, *arguments).err
    (folder,) = (path.parent for path in tmp_path.rglob("result.json"))
    (tmp_path / "edited.py").write_text((tmp_path / "edited.py").read_text() + "SCALE = 2\n")
    del sys.modules["edited"]  # as in a new process
    assert "The code of edited:" in refusal("sweep", *arguments)
    assert "has changed" in refusal("train", *arguments[:-1], folder)
    (folder / "model.safetensors").unlink()
    assert "If you trust" in refusal("predict", folder, write_images(tmp_path / "new", ["any"]))
