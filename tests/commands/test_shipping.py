"""Exports, sorted copies, and the same from Python."""

import json
import math
import shutil
from pathlib import Path

import onnx
import pandas as pd
import pytest
import torch

import lowland
from lowland.commands.export import to_onnx
from lowland.commands.predict import folder_name
from tests.helpers import COLORS, paint, rows_of, save, scene


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    paint(root / "labeled", COLORS, 15, seed=1)
    paint(root / "heap", COLORS, 8, seed=2, flat=True)
    return root


@pytest.fixture(scope="module")
def run(data, backbone, tmp_path_factory):
    paths = sorted(map(str, (data / "labeled").rglob("*.png")))
    frame = pd.DataFrame({"path": paths, "label": [Path(path).parent.name for path in paths]})
    return lowland.train(
        "ssl/dinov2", *backbone, labeled=frame, unlabeled=data / "heap", out=tmp_path_factory.mktemp("a")
    ).path


@pytest.fixture(scope="module")
def convnet(data, tmp_path_factory):
    keys = (
        "method=erm",
        "steps=40",
        "model.name=cnn-16",
        "model.pretrained=false",
        "model.freeze_share=0",
        "data.image_size=16",
    )
    return lowland.train(
        "ssl/images", *keys, "precision=fp32", labeled=data / "labeled", out=tmp_path_factory.mktemp("b")
    ).path


@pytest.mark.parametrize("kind", ["run", "convnet"])
def test_an_int8_file_holds_bytes_and_names_the_runs_classes(kind, data, request, tmp_path):
    run = request.getfixturevalue(kind)
    exported, model = lowland.export(run, tmp_path / "small.onnx", int8=True), lowland.load(run)
    weights = onnx.load(exported.path).graph.initializer
    counts = [math.prod(each.dims) for each in weights]
    assert sum(
        count for count, each in zip(counts, weights, strict=True) if each.data_type == onnx.TensorProto.INT8
    ) > 0.8 * sum(counts)
    images = model.prepare(sorted((data / "heap").iterdir()))
    assert torch.equal(to_onnx.runner(exported.path)(images).argmax(1), model(images).argmax(1))
    assert (exported.size, exported.agreement) == (exported.path.stat().st_size, 1)


def test_an_export_that_disagrees_is_not_written(convnet, cli, tmp_path, monkeypatch):
    runner = to_onnx.runner
    monkeypatch.setattr(to_onnx, "runner", lambda path: lambda images: runner(path)(images) / 2)
    assert "so it is not written" in cli("export", convnet, "--out", tmp_path / "new/model.onnx", code=1).err
    assert list(tmp_path.iterdir()) == []


def test_an_export_carries_the_threshold_that_predict_abstains_by(run, data, cli, tmp_path):
    cli("export", run, "--format", "timm", "--out", tmp_path / "model")
    least = json.loads((tmp_path / "model/config.json").read_text())["thresholds"]["0.95"]
    assert f"below a confidence of {least:.3f}" in cli("predict", run, data / "heap", "--accuracy", 0.95).err


def test_only_int8_needs_the_runs_images(data, backbone, cli, refusal, tmp_path):
    own = shutil.copytree(data / "labeled", tmp_path / "own")
    lowland.train("ssl/dinov2", *backbone, labeled=own, out=tmp_path / "run")
    shutil.rmtree(own)
    assert "made-up images" in cli("export", tmp_path / "run", "--format", "timm", "--out", tmp_path / "model").out
    assert "needs images like those" in refusal("export", tmp_path / "run", "--int8", "--out", tmp_path / "m.onnx")


def test_sorting_copies_each_image_once_and_overwrites_nothing(run, data, cli, tmp_path):
    new, red = shutil.copytree(data / "heap", tmp_path / "new"), sorted((data / "heap").glob("red*"))
    (new / "more").mkdir()
    shutil.copy(red[1], new / "more" / red[0].name)
    mine = save(scene(0), new / "sorted/red" / red[2].name)
    before = {path: path.read_bytes() for path in new.rglob("*.png")}
    for _ in range(2):
        rows = rows_of(cli("predict", run, new, "--top", 2, "--sort", new / "sorted").out)[::2]
        assert len(rows) == len([path for path in (new / "sorted").rglob("*.*") if path != mine]) == 33
    assert all(path.read_bytes() == content for path, content in before.items())
    for row in rows:
        assert before[Path(row["path"])] in [path.read_bytes() for path in (new / "sorted" / row["label"]).iterdir()]

    cli("predict", run, data / "heap", "--accuracy", 0.9999, "--sort", tmp_path / "strict")
    assert [(each.name, len(list(each.iterdir()))) for each in (tmp_path / "strict").iterdir()] == [("unsure", 32)]


def test_no_label_leads_out_of_the_sorted_folder(tmp_path):
    labels = ["..", ".", "../x", "/etc", "a/b", "a%2Fb", "a\\b", "c:", "émeu"]
    names = list(map(folder_name, labels))
    assert {(tmp_path / name).resolve().parent for name in names} == {tmp_path}
    assert (len(set(names)), names[-1]) == (len(labels), "émeu")


def test_python_abstains_and_reads_a_folder_as_the_command_does(run, data, cli, tmp_path):
    folder = data / "heap"
    rows, model = rows_of(cli("predict", run, folder, "--accuracy", 0.95).out), lowland.load(run)
    predictions = model.predict(folder, accuracy=0.95)
    assert [(each.path, each.label) for each in predictions] == [(row["path"], row["label"] or None) for row in rows]
    assert "red" in {label for label, _ in predictions}
    assert {label for label, _ in model.predict(folder, accuracy=0.9999)} == {None}
    assert model.predict(pd.DataFrame(rows)) == model.predict(folder)
    bright = paint(tmp_path / "bright", ["red", "green", "tan"], 10, seed=5, light=50, flat=True)
    assert {label for label, _ in model.predict(bright, accuracy=0.9)} == {None}


def test_pythons_suggestions_are_the_commands_and_train_takes_them_back(data, backbone, cli, tmp_path):
    keys = *backbone, f"data.source={data / 'heap'}"
    frame = lowland.suggest("ssl/dinov2", *keys, count=12)
    assert list(frame.path) == [row["path"] for row in rows_of(cli("suggest", "ssl/dinov2", *keys, "--count", 12).out)]
    frame["label"] = [Path(path).name.split("-")[0] for path in frame.path]
    result = lowland.train("ssl/dinov2", *backbone, labeled=frame, unlabeled=[data / "heap"], out=tmp_path)
    assert f"accuracy on images that a model picked {result.accuracy:.1%}" in str(result)
    assert (result.test_accuracy, json.loads((tmp_path / "result.json").read_text())["accuracy"]) == (None, None)


def test_a_run_on_a_data_frame_suggests_among_its_own_unlabeled_files(run, data):
    assert {Path(path).parent for path in lowland.suggest(run, count=5).path} == {data / "heap"}
