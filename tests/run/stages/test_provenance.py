"""A result belongs to its inputs, and anything half written can be run again."""

import importlib
import json
import shutil
import sys

import pytest
import torch

import lowland
from lowland.utils.user_code import code_digest
from tests.helpers import same_bits, tiny, weights_of
from tests.inputs import save, scene, write_backbone, write_images

NET = """import torch
from torch import nn
from own_parts import TOP

class Net(nn.Module):
    def __init__(self, classes, channels):
        super().__init__()
        self.conv, self.head = nn.Conv2d(channels, 4, 3), nn.Linear(4, classes)
        self.conv.load_state_dict(torch.load("conv.pt"))

    def forward(self, images):
        return self.head(self.conv(images[:, :, TOP:]).relu().mean((2, 3)))
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes a model of the user's, with a file of constants and one of weights, as a new process would find them."""

    def write(top=0, seed=0):
        (tmp_path / "own_net.py").write_text(NET), (tmp_path / "own_parts.py").write_text(f"TOP = {top}")
        torch.manual_seed(seed)
        torch.save(torch.nn.Conv2d(3, 4, 3).state_dict(), "conv.pt")
        for name in ("own_net", "own_parts"):
            sys.modules.pop(name, None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_images(tmp_path / "photos", ["cat", "dog"])
    write()
    yield write
    write()


KEYS = tiny("ssl", "erm", "data.source=photos", "data.labels=null")


@pytest.mark.parametrize("change", [{"top": 2}, {"seed": 1}])
def test_a_finished_run_is_not_passed_off_after_a_file_that_its_model_reads_has_changed(change, edit, cli, refusal):
    command = "train", *KEYS, "model.name=own_net:Net", "--out", "run"
    first = cli(*command).out
    assert cli(*command).out == first
    edit(**change)
    assert "own_net:Net ha" in refusal(*command)
    assert cli("train", "run/config.yaml", "--out", "run").out == first


def test_nor_after_its_start_or_its_backbone_was_replaced(edit, cli, refusal, tmp_path):
    cli("train", *KEYS, "--out", "first")
    commands = [("train", *KEYS, "model.start_from=first", "--out", "second")]
    commands.append(("train", *KEYS, write_backbone(tmp_path / "vit"), "data.image_size=16", "--out", "third"))
    for command in commands * 2:
        cli(*command)
    shutil.rmtree("first"), cli("train", *KEYS, "seed=1", "--out", "first")
    write_backbone(tmp_path / "vit", img_size=16, patch_size=4, depth=1)
    for command in commands:
        assert "have changed since the run" in refusal(*command)


def test_the_features_of_edited_code_are_made_anew(edit, monkeypatch, tmp_path):
    def head(out):
        import own_net

        model = own_net.Net(2, 3)
        frozen = "model={frozen: true, fit_head: probe}", "steps=0"
        keys = [key for key in KEYS if not key.startswith("model.name")]
        return weights_of(lowland.train(*keys, *frozen, model=model, out=out).path)

    sys.path.append(str(tmp_path))
    head("before"), edit(top=2)
    cached = head("cached")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    assert same_bits(cached, head("fresh"))


@pytest.mark.parametrize("keys", [[], ["model={frozen: true, fit_head: probe}", "steps=0"]])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_model_that_is_gone_or_damaged_is_saved_again(keys, damage, edit, tmp_path):
    before = weights_of(lowland.train(*KEYS, "data.val=0.3", *keys, out="run").path)
    before = {name: each.clone() for name, each in before.items()}
    damage(tmp_path / "run/model.safetensors")
    assert same_bits(before, weights_of(lowland.train(*KEYS, "data.val=0.3", *keys, out="run").path))


@pytest.mark.parametrize("unwritten", [["result.json"], ["result.json", "model.safetensors", "split.json"]])
def test_a_soup_or_an_export_that_was_killed_is_made_by_the_same_command(unwritten, edit, cli, tmp_path):
    cli(
        "sweep",
        *KEYS,
        write_backbone(tmp_path / "vit"),
        "data.image_size=16",
        "optimizer.lr=0.01,0.02",
        "--out",
        "runs",
    )
    cli("soup", "runs", "--out", "soup")
    for name in unwritten:
        (tmp_path / "soup" / name).unlink()
    cli("soup", "runs", "--out", "soup")
    (tmp_path / "model").mkdir(), (tmp_path / "model/config.json.partial").touch()
    cli("export", "soup", "--format", "timm", "--out", "model")
    assert {path.name for path in (tmp_path / "model").iterdir()} == {"README.md", "config.json", "model.safetensors"}


def test_runs_of_other_code_are_not_pooled_as_seeds(edit, cli):
    for seed in (0, 1):
        edit(top=seed)
        cli("train", *KEYS, "model.name=own_net:Net", "data.test=0.3", f"seed={seed}", "--out", f"runs/{seed}")
    assert [cell["runs"] for cell in json.loads(cli("report", "runs", "--format", "json").out)] == [1, 1]


def test_nor_are_domainbeds_logs_of_other_defaults(refusal, tmp_path):
    for trial, size in enumerate((32, 64)):
        arguments = {"dataset": "X", "algorithm": "ERM", "test_envs": [0], "trial_seed": trial, "hparams_seed": 0}
        scores = {f"env{domain}_{part}_acc": 0.5 for domain in (0, 1) for part in ("in", "out")}
        (tmp_path / str(trial)).mkdir()
        line = {"args": arguments, "hparams": {"batch_size": size}, "step": 0} | scores
        (tmp_path / f"{trial}/results.jsonl").write_text(json.dumps(line))
    assert "batch_size is 32 in one and 64 in the other" in refusal("report", tmp_path)


def test_code_is_hashed_through_any_import_and_is_not_run_for_that(edit, tmp_path):
    imports = "try:\n    from .own_parts import TOP\nexcept ImportError:\n    from own_parts import TOP\n"
    script = "if __name__ == '__main__':\n    from script import go\n"
    (tmp_path / "script.py").write_text("raise SystemExit")
    digests = set()
    for top in (0, 2):
        edit(top=top)
        (tmp_path / "own_net.py").write_text(imports + script + "Net = object\ndef build(): ...")
        digests.add(code_digest("own_net:build"))
    assert len(digests - {None}) == 2


def test_code_that_was_edited_and_not_reloaded_is_refused(edit, tmp_path):
    first = code_digest("own_net:Net")
    (tmp_path / "own_parts.py").write_text("TOP = 12")
    with pytest.raises(ValueError, match=r"own_parts\.py has changed since it was imported"):
        code_digest("own_net:Net")
    importlib.reload(sys.modules["own_parts"])
    assert code_digest("own_net:Net") != first


def test_changed_data_is_described_in_words(refusal, tmp_path):
    source = write_images(tmp_path / "photos", ["cat", "dog"], 4)
    command = *tiny("ssl", "erm", f"data.source={source}", "data.labels=null"), "--out", tmp_path / "run"
    lowland.train(*command[:-2], out=command[-1])
    first = min((source / "cat").iterdir())
    first.rename(source / "dog/moved.png")
    assert "the same images have other labels" in refusal("train", *command)
    (source / "dog/moved.png").unlink()
    for number in range(5):
        save(scene(number), source / f"fox/{number}.png")
    assert "5 images added, the class 'fox' added, 1 image gone" in refusal("train", *command)
