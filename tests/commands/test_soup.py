"""`lowland soup`."""

import json

import pytest
import torch

import lowland
from lowland.commands.inference.classifier import load_as_trained
from lowland.commands.inference.predictions import experiment_of, with_images
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import stored_recipe
from tests.helpers import CPU, batches_for, tiny
from tests.inputs import domain_folders, write_images

NET = "model.name=cnn-4"


def train(folder, *keys, rates=(0.003, 0.01, 0.03), task="domaingen"):
    arguments = tiny(task, "erm", NET, "steps=30", "log_every=30", "evaluate_every=30", "checkpoint_every=30", *keys)
    return [lowland.train(*arguments, f"optimizer.lr={lr}", out=folder / str(lr)) for lr in rates]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs"), "data.labels=null", rates=(0.003, 0.004, 0.005, 0.3))


def test_a_soup_has_the_mean_weights_and_statistics_of_its_own_and_is_a_run(runs, cli, tmp_path):
    cli("soup", *(run.path for run in runs[:3]), "--out", tmp_path / "soup")
    model, *each = (
        load_as_trained(CPU, RunFolder(path), False).model
        for path in (tmp_path / "soup", *(run.path for run in runs[:3]))
    )
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight, sum(own.get_parameter(name) for own in each) / 3)

    folder = RunFolder(tmp_path / "soup")
    experiment = experiment_of(stored_recipe(folder), folder)
    batches = batches_for(with_images(experiment, experiment.split.rows), folder.read_model().preprocessing)
    batches = batches.load(range(50), CPU, 0)
    norm, seen = next(layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)), []
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.cat([view for batch in batches for view in batch.labeled]))
    torch.testing.assert_close(norm.running_mean, seen[0].mean((0, 2, 3)))

    stored = json.loads((tmp_path / "soup/result.json").read_text())
    assert lowland.evaluate(tmp_path / "soup").accuracy == stored["accuracy"]
    assert "000.png" in cli("predict", tmp_path / "soup", write_images(tmp_path / "new", ["any"])).out
    cli("measure", tmp_path / "soup", "--only", "local_inconsistency", "--images", "8", "--probes", "2")
    records = json.loads(cli("report", runs[0].path, tmp_path / "soup", "--format", "json").out)
    assert [(each["method"], each["mean"]) for each in records] == [
        ("erm", runs[0].accuracy),
        ("erm soup", stored["accuracy"]),
    ]


def test_soups_of_other_runs_are_other_rows(runs, cli, tmp_path):
    for name, chosen in (("low", runs[:2]), ("high", runs[1:3])):
        cli("soup", *(run.path for run in chosen), "--out", tmp_path / name)
    records = json.loads(cli("report", tmp_path, "--format", "json").out)
    assert [each["settings"] for each in records] == [{"optimizer.lr": "0.003,0.004"}, {"optimizer.lr": "0.004,0.005"}]


def test_a_greedy_soup_never_validates_below_the_best_run(runs, cli, tmp_path):
    cli("soup", runs[0].path.parent, "--out", tmp_path / "soup", "--greedy")
    best = max(runs, key=lambda run: run.val_accuracy)
    chosen = json.loads((tmp_path / "soup/split.json").read_text())["soup"]["runs"]
    assert chosen[0] == str(best.path)
    assert str(runs[-1].path) not in chosen
    assert json.loads((tmp_path / "soup/result.json").read_text())["val_accuracy"] >= best.val_accuracy


def test_over_a_frozen_backbone_its_logits_are_the_mean_of_the_runs(backbone, cli, tmp_path):
    data = f"data.source={write_images(tmp_path / 'images', domain_folders(), count=10)}", "data.test_domain=sketch"
    keys = *data, *backbone, "model.frozen=true", "model.fit_head=probe", "data.labels=8"
    paths = [
        run.path for seed in (0, 1) for run in train(tmp_path / f"runs/{seed}", *keys, f"seed={seed}", rates=[0.01])
    ]
    assert (
        "validation" not in cli("soup", tmp_path / "runs", "--out", tmp_path / "runs/soup").out
    )  # each saw the other's
    soup = lowland.load(tmp_path / "runs/soup")
    images = soup.prepare(sorted((tmp_path / "images/sketch").rglob("*.png")))
    soup_logits, *others = (
        lowland.load(path)(images) * RunFolder(path).read_temperature() for path in (tmp_path / "runs/soup", *paths)
    )
    torch.testing.assert_close(soup_logits, sum(others) / 2)
    cli("export", tmp_path / "runs/soup", "--format", "timm", "--out", tmp_path / "timm")
    assert "Averaged 2 of 2" in cli("soup", tmp_path / "runs", "--out", tmp_path / "again").err


@pytest.mark.parametrize(
    ("key", "options", "words"),
    [
        ("seed=1", [], "differ in seed"),
        ("data.test_domain=60", [], "differ in data.test_domain"),
        ("data.labels=30", [], "differ in data.labels"),
        ("model.name=cnn-8", [], "differ in model.name"),
        ("data.split_seed=1", ["--greedy"], "validation images that all the runs share"),
    ],
)
def test_runs_that_do_not_belong_together_are_refused(key, options, words, runs, refusal, tmp_path):
    (other,) = train(tmp_path, "data.labels=null", key, "steps=1", rates=[0.01])
    assert words in refusal("soup", runs[0].path, other.path, "--out", tmp_path / "soup", *options)
    assert not (tmp_path / "soup").exists()


def test_a_soup_is_never_tested_on_what_one_of_its_runs_trained_on_and_overwrites_nothing(runs, refusal, tmp_path):
    for seed in (0, 1):
        train(tmp_path / f"runs/{seed}", "data.test_domain=null", f"data.split_seed={seed}", "steps=1", rates=[0.01])
    assert "test images of another" in refusal("soup", tmp_path / "runs", "--out", tmp_path / "soup")
    assert "holds a run already" in refusal("soup", runs[0].path.parent, "--out", runs[0].path)
    assert "at least 2" in refusal("soup", runs[0].path, "--out", tmp_path / "soup")
