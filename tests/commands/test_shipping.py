"""Exports, sorted copies, and the same from Python."""

import errno
import json
import math
import shutil
import subprocess
import sys
from collections import Counter
from itertools import compress
from pathlib import Path

import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

import lowland
from lowland.commands.export import to_onnx, trial
from lowland.commands.predict import sorting
from lowland.commands.predict.sorting import folder_name
from lowland.run.folder.run_folder import RunFolder
from lowland.utils.messages import TrainingError
from tests.helpers import record_calls, rows_of
from tests.inputs import COLORS, paint, save, scene, wide_profile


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


def run_onnx(path, images):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})[0])


@pytest.mark.parametrize("kind", ["run", "convnet"])
def test_an_int8_file_holds_bytes_and_names_the_runs_classes(kind, data, request, tmp_path):
    run = request.getfixturevalue(kind)
    exported, model = lowland.export(run, tmp_path / "small.onnx", int8=True), lowland.load(run)
    weights = onnx.load(exported.path).graph.initializer
    counts = [math.prod(each.dims) for each in weights]
    is_byte = [each.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8) for each in weights]
    assert sum(compress(counts, is_byte)) > 0.8 * sum(counts)
    images = model.prepare(sorted((data / "heap").iterdir()))
    logits = run_onnx(exported.path, images)
    assert torch.equal(logits.argmax(1), model(images).argmax(1))
    torch.testing.assert_close(
        torch.cat([run_onnx(exported.path, each) for each in images[:5].split(1)]), logits[:5], atol=1e-3, rtol=0
    )
    assert (exported.size, exported.agreement) == (exported.path.stat().st_size, 1)


def test_an_export_that_disagrees_is_not_written(convnet, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(to_onnx.Onnx, "runner", lambda _, path: lambda images: run_onnx(path, images) / 2)
    assert "so it is not written" in cli("export", convnet, "--out", tmp_path / "new/model.onnx", code=1).err
    assert list(tmp_path.iterdir()) == []


def test_an_export_that_loses_one_rare_class_is_not_written():
    ours = torch.eye(2)[(torch.arange(200) < 4).long()]
    with pytest.raises(TrainingError, match="0 of the 4 images that the run takes for 'torn'"):
        trial.require_agreement(torch.eye(2)[[0] * 200], ours, ["sound", "torn"], "", int8=True)


def test_a_rare_class_is_among_the_images_that_set_the_ranges_and_among_those_that_are_tried(
    backbone, tmp_path, monkeypatch
):
    monkeypatch.setattr(trial, "TO_CHECK_INT8", 6), monkeypatch.setattr(trial, "TO_QUANTIZE_BY", 4)
    paint(tmp_path / "data", ["green"], 80, seed=0), paint(tmp_path / "data", ["red"], 3, seed=1)
    model = lowland.load(lowland.train("ssl/dinov2", *backbone, labeled=tmp_path / "data", out=tmp_path / "run").path)
    images, _ = trial.sample(model, [], int8=True)
    is_red, is_for_ranges = model(images).argmax(1) == 1, trial.for_ranges(model, images)
    assert (is_red[is_for_ranges].sum(), is_red[~is_for_ranges].sum()) == (1, 2)


def test_an_export_carries_each_classs_threshold(run, cli, tmp_path):
    cli("export", run, "--format", "timm", "--out", tmp_path / "model")
    config, thresholds = (
        json.loads((tmp_path / "model/config.json").read_text()),
        RunFolder(run).read_held_out().thresholds(0.95, 4),
    )
    assert config["class_thresholds"]["0.95"] == dict(zip(sorted(COLORS), thresholds, strict=True))
    assert (config["thresholds"]["0.95"], "0.99" in config["class_thresholds"]) == (thresholds.max(), False)
    assert "| red | 15 | 100% |" in (tmp_path / "model/README.md").read_text()


@pytest.mark.parametrize("resize", ["squash", "crop", "pad"])
def test_the_exported_script_gives_predicts_answers_without_torch(resize, data, cli, refusal, tmp_path):
    keys = "model.name=cnn-4", "model.pretrained=false", "data.image_size=16", "precision=fp32", f"data.resize={resize}"
    run = lowland.train("ssl/dinov2", *keys, labeled=data / "labeled", out=tmp_path / "run").path
    photo, turned = scene(1).resize((60, 40)), Image.Exif()
    turned[274] = 6
    (new := tmp_path / "new").mkdir()
    (
        photo.save(new / "plain.jpg"),
        photo.save(new / "turned.jpg", exif=turned),
        photo.save(new / "wide.jpg", icc_profile=wide_profile()),
    )
    photo.convert("P").save(new / "palette.png", transparency=0)
    rows = rows_of(cli("predict", run, new).out)
    cli("export", run, "--out", tmp_path / "it's.onnx")
    program = "import runpy, sys; sys.modules.update(torch=None, lowland=None); del sys.argv[0]\n"
    program += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = sys.executable, "-c", program, tmp_path / "it's.py", *(row["path"] for row in rows)
    theirs = rows_of(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert [row["label"] for row in theirs] == [row["label"] for row in rows]
    assert [float(row["confidence"]) for row in theirs] == pytest.approx(
        [float(row["confidence"]) for row in rows], abs=0.01
    )
    assert str(tmp_path) not in (tmp_path / "it's.md").read_text()
    (tmp_path / "it's.onnx").unlink()
    assert "it's.py exists already" in refusal("export", run, "--out", tmp_path / "it's.onnx")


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
        assert len(rows) == len([path for path in (new / "sorted").rglob("*.png") if path != mine]) == 33
    assert all(path.read_bytes() == content for path, content in before.items())
    for row in rows:
        assert before[Path(row["path"])] in [path.read_bytes() for path in (new / "sorted" / row["label"]).iterdir()]

    cli("predict", run, data / "heap", "--accuracy", 0.9999, "--sort", tmp_path / "strict")
    assert [(each.name, len(list(each.iterdir()))) for each in tmp_path.glob("strict/*/")] == [("unsure", 32)]


def test_sorting_again_moves_its_own_copies_and_leaves_the_users(run, data, cli, tmp_path):
    cli("predict", run, data / "heap", "--accuracy", 0.9999, "--sort", tmp_path)
    mine = next(tmp_path.glob("unsure/red*"))
    (tmp_path / "by hand").mkdir()
    mine.rename(tmp_path / "by hand" / mine.name)
    assert "Leaving 1 image" in cli("predict", run, data / "heap", "--sort", tmp_path).err
    folders = Counter(path.parent.name for path in tmp_path.glob("*/*"))
    assert folders == dict.fromkeys(COLORS, 8) | {"red": 7, "by hand": 1}


def test_sorting_knows_an_image_whose_original_has_a_new_name(run, data, cli, tmp_path):
    new = shutil.copytree(data / "heap", tmp_path / "new")
    cli("predict", run, new, "--accuracy", 0.9999, "--sort", tmp_path / "sorted")
    for path in list(new.iterdir()):
        path.rename(path.with_name(f"trip-{path.name}"))
    cli("predict", run, new, "--sort", tmp_path / "sorted")
    assert Counter(path.parent.name for path in tmp_path.glob("sorted/*/*")) == dict.fromkeys(COLORS, 8)


def test_sorting_reads_each_image_of_a_common_name_once(run, cli, tmp_path, monkeypatch):
    for number, path in enumerate(paint(tmp_path / "flat", ["red"], 30, seed=0, flat=True).iterdir()):
        save(Image.open(path), tmp_path / f"new/{number}/image.png")
    hashes = record_calls(monkeypatch, sorting, "content_hash")
    for _ in range(2):
        cli("predict", run, tmp_path / "new", "--sort", tmp_path / "sorted")
    assert len(hashes) == len(list(tmp_path.glob("sorted/red/*"))) == 30


def test_a_full_disk_is_named_and_not_the_photo(run, data, cli, tmp_path, monkeypatch):
    def full(source, _):
        raise OSError(errno.ENOSPC, "No space left on device", str(source))

    monkeypatch.setattr(shutil, "copy2", full)
    assert f"Cannot write {tmp_path}/green/" in cli("predict", run, data / "heap", "--sort", tmp_path, code=1).err
    with Path("/dev/full").open("w") as output:
        done = subprocess.run(
            [sys.executable, "-m", "lowland", "recipes"], stdout=output, stderr=subprocess.PIPE, text=True
        )
    assert done.stderr == "error: Cannot write the output: No space left on device. Make room on the disk.\n"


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
