"""The dinov2 recipes, on a small stand-in."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import lowland
from lowland.common.engine.optimizer import Optimizer
from lowland.heads import graph
from lowland.heads.classifier import FewLabelClassifier
from lowland.models.scoring import EvalLoader
from lowland.run.registry import PARTS
from lowland.run.stages.train import trial_step
from tests.helpers import (
    CPU,
    fail_before,
    make_experiment,
    record_calls,
    rows_of,
    same_bits,
    snapshot,
    tiny,
    weights_of,
)
from tests.inputs import domain_folders, write_backbone, write_images, write_manifest

FROZEN = "model.frozen=true", "model.fit_head=propagate"


def noise(folder, count, seed=0):
    """Images that say nothing of any label."""
    folder.mkdir()
    for index, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), np.uint8)):
        Image.fromarray(pixels).resize((16, 16)).save(folder / f"{index}.png")
    return [folder / f"{index}.png" for index in range(count)]


def test_a_run_without_test_images_trains_on_every_label_and_cross_validates(backbone, cli, tmp_path):
    write_images(tmp_path / "labeled", ["cat", "dog"], count=7)
    write_images(tmp_path / "rest", ["cat", "dog"], count=20, seed=1)
    keys = f"data.source={tmp_path / 'labeled'}", f"data.unlabeled={tmp_path / 'rest'}", *backbone
    printed = cli("train", "ssl/dinov2", *keys, "--out", tmp_path / "run").out
    assert printed.startswith(
        "The fitted head: cross-validated accuracy 100.0% (95% interval 71.0% to 100.0%; labels alone 100.0%)"
    )
    split = json.loads((tmp_path / "run/split.json").read_text())
    assert (len(split["labeled"]), len(split["unlabeled"]), split["test"], split["val"]) == (14, 54, [], [])
    assert cli("evaluate", tmp_path / "run").out.startswith("cross-validated accuracy 100.0% (95%")


def test_a_fitted_run_builds_no_optimizer_and_its_folds_share_one_graph(backbone, tmp_path, monkeypatch):
    optimizers, graphs = (
        record_calls(monkeypatch, Optimizer, "__init__"),
        record_calls(monkeypatch, graph, "neighbor_graph"),
    )
    keys = f"data.source={write_images(tmp_path / 'data', ['cat', 'dog'], count=20)}", "data.labels=10", *backbone
    assert lowland.train("ssl/dinov2", *keys, out=tmp_path / "fitted").cross_validation["folds"] == 5
    assert (len(optimizers), len(graphs)) == (0, 1)
    lowland.train("ssl/dinov2", *keys, "steps=1", out=tmp_path / "trained")
    assert (len(optimizers), len(graphs)) == (1 + 5, 2)


def test_a_second_run_embeds_nothing(backbone, tmp_path, monkeypatch):
    source, calls = (
        write_images(tmp_path / "data", domain_folders(), seed=7),
        record_calls(monkeypatch, EvalLoader, "load"),
    )
    for domain, count in (("art", 36), ("photo", 0)):
        calls.clear()
        keys = f"data.source={source}", f"data.test_domain={domain}", *backbone
        assert lowland.train("domaingen/dinov2", *keys, out=tmp_path / domain).accuracy == 1
        assert sum(len(arguments[1]) for arguments, _ in calls) == count


@pytest.mark.parametrize("part", sorted(set(PARTS) - {"simclr", "miro"}))
def test_every_part_trains_the_head_of_a_frozen_trunk(part, backbone):
    step, batches = trial_step(make_experiment(*tiny("domaingen", part, *FROZEN, *backbone)), CPU)
    batches.view_loader.features.values.normal_(generator=torch.Generator().manual_seed(0))
    before = snapshot(step.network.model)
    for index, batch in enumerate(batches.load(range(3), CPU, 0)):
        step(batch, index)
    assert before.keys() == {"head.weight", "head.bias"}
    assert not step.diverged()
    assert not any(torch.equal(before[name], now) for name, now in snapshot(step.network.model).items())


def test_the_trunk_is_stored_once_and_a_resumed_run_needs_the_same(backbone, refusal, tmp_path, monkeypatch):
    source, name = write_images(tmp_path / "data", ["cat", "dog"], count=12), write_backbone(tmp_path / "model")
    keys = tiny("ssl", "fixmatch+sam+sft", *FROZEN, *backbone, name, f"data.source={source}", "data.labels=10")
    unbroken = lowland.train(*keys, out=tmp_path / "unbroken")
    sizes = [(unbroken.path / file).stat().st_size for file in ("checkpoint.pt", "model.safetensors")]
    assert sizes[0] < sizes[1] / 10
    for out in ("resumed", "changed"):
        with monkeypatch.context() as patch:
            fail_before(3, KeyboardInterrupt(), patch)
            with pytest.raises(KeyboardInterrupt):
                lowland.train(*keys, out=tmp_path / out)
    resumed = lowland.train(*keys, out=tmp_path / "resumed")
    assert same_bits(weights_of(unbroken.path), weights_of(resumed.path))
    assert resumed.cross_validation == unbroken.cross_validation
    write_backbone(tmp_path / "model", img_size=16, patch_size=4, depth=1)
    assert "have changed since" in refusal("train", *keys, "--out", tmp_path / "changed")
    assert "not those that this run" in refusal(
        "train", tmp_path / "changed/config.yaml", "--out", tmp_path / "changed"
    )


@pytest.mark.parametrize("alike", ["bytes", "pixels", "group"])
def test_copies_and_groups_do_not_cross_folds(alike, backbone, cli, tmp_path, monkeypatch):
    """The labels are noise, so only an image's twin could give them away."""
    rows = []
    for index, path in enumerate(noise(tmp_path / "images", 30)):
        twin = path.with_name(f"twin{index}.{'bmp' if alike == 'pixels' else 'png'}")
        pixels = np.array(Image.open(path))
        Image.fromarray(np.roll(pixels, 4, axis=0) if alike == "group" else pixels).save(twin)
        patient = {"patient": index} if alike == "group" else {}
        rows += [{"path": each, "label": index % 3} | patient for each in (path, twin)]
    keys = "ssl/dinov2", f"data.source={write_manifest(tmp_path / 'all.csv', rows)}", *backbone
    fits = record_calls(monkeypatch, FewLabelClassifier, "_fit_to")
    score = lowland.train(*keys, out=tmp_path / "run").cross_validation
    folds = [kept for (_, kept), _ in fits if not kept.all()]
    assert (score["accuracy"] < 0.5, score["images"], len(folds)) == (True, 60, 5)
    assert all((kept[::2] == kept[1::2]).all() for kept in folds)
    assert np.sum(folds) == 4 * 60

    cli("sweep", *keys, "--folds", 3, "--out", tmp_path / "folds")
    (cell,) = json.loads(cli("report", tmp_path / "folds", "--format", "json").out)
    splits = [json.loads(path.read_text()) for path in (tmp_path / "folds").rglob("split.json")]
    assert (cell["runs"], sorted(row for split in splits for row in split["test"])) == (3, list(range(60)))
    assert not any({row // 2 for row in split["test"]} & {row // 2 for row in split["unlabeled"]} for split in splits)


@pytest.mark.parametrize("task", ["ssl", "domaingen"])
@pytest.mark.parametrize("seed", range(3))
def test_a_group_has_one_role(task, seed, tmp_path):
    patients = np.random.default_rng(seed).integers(0, 25, 120)
    rows = [
        {"path": path, "label": index % 3 if index < 100 else "", "domain": index % 2, "Patient ID": patients[index]}
        for index, path in enumerate(noise(tmp_path / "images", 120))
    ]
    keys = f"data.source={write_manifest(tmp_path / 'all.csv', rows)}", "data.val=0.2", "data.test=0.2", f"seed={seed}"
    for more in ((), ("data.folds=3", "data.fold=1")):
        split = make_experiment(f"{task}/images", *keys, "data.group=patient_id", *more).split
        train, val, test = (set(patients[rows]) for rows in (split.pool, split.val, split.test))
        assert not (train & val)
        assert not (train & test)
        assert not (val & test)
        assert min(len(split.val), len(split.test)) >= 5
        assert len(split.rows) >= 100


def test_one_label_a_class_trains_but_cannot_be_scored(backbone, cli, refusal, tmp_path):
    source = write_images(tmp_path / "data", ["cat", "dog"], count=1)
    printed = cli("train", "ssl/dinov2", f"data.source={source}", *backbone, "--out", tmp_path / "run")
    assert ("not scored" in printed.out, "cannot score 2 of the 2" in printed.err) == (True, True)
    assert [row["label"] for row in rows_of(cli("predict", tmp_path / "run", source).out)] == ["cat", "dog"]
    assert "needs held-out predictions" in refusal("predict", tmp_path / "run", source, "--accuracy", 0.9)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["method=fixmatch"], "Give it some, such as steps=200"),
        (["model.lora=4"], "model.frozen and model.lora each say"),
        (["data.augment=[D4]"], "data.augment would do nothing"),
        (["model.fit_head=false"], "nothing would be learned"),
        (["data.group=patient"], "has no column 'patient'"),
        (["data.folds=3", "data.fold=3"], "must be below data.folds"),
        (["method=simclr", "steps=2"], "model.frozen"),
    ],
)
def test_keys_that_have_no_meaning_together_are_refused(keys, message, backbone, refusal, tmp_path):
    assert message in refusal("train", "ssl/dinov2", "data.source=digits", *backbone, *keys, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("task", ["ssl", "domaingen"])
def test_copies_do_not_cross_into_the_images_that_select_and_calibrate(task, tmp_path):
    rows = []
    for index, path in enumerate(noise(tmp_path / "images", 40)):
        Image.open(path).save(twin := path.with_suffix(".bmp"))
        rows += [{"path": each, "label": index % 2, "domain": index % 3 > 0} for each in (path, twin)]
    split = make_experiment(f"{task}/dinov2-lora", f"data.source={write_manifest(tmp_path / 'all.csv', rows)}").split
    assert len(split.val) >= 8
    assert not set(split.val // 2) & set(split.pool // 2)


def test_a_sweep_without_test_images_shows_the_cross_validation(backbone, cli, tmp_path):
    rows = [{"path": path, "label": index % 2} for index, path in enumerate(noise(tmp_path / "images", 20))]
    keys = "ssl/dinov2", f"data.source={write_manifest(tmp_path / 'all.csv', rows)}", *backbone
    table = cli("sweep", *keys, "--out", tmp_path / "runs").out
    (run,) = (path.parent for path in (tmp_path / "runs").rglob("result.json"))
    assert "cross-validated accuracy in %" in table
    assert f"{100 * lowland.train(*keys, out=run).cross_validation['accuracy']:.1f}" in table.split()
    again = lowland.train(*keys, f"model.start_from={run}", out=tmp_path / "next")  # a frozen trunk has seen no label
    assert again.cross_validation["images"] == 20
