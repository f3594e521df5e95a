import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import lowland
from lowland.data.reading import read_table
from lowland.run.recipes import load_recipe
from tests.helpers import TINY, rows_of, tiny
from tests.inputs import domain_folders, write_images

CLASSES = ["=cat", "dog, big", "émeu"]
QUICK = ("method=erm", "steps=60", "batch_size=8", "evaluate_every=30", "precision=fp32", "model.pretrained=false")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("pets"), CLASSES, count=10, size=40)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    lowland.train(
        "ssl/images",
        f"data.source={data}",
        *QUICK,
        "model.name=test_resnet",
        "data.image_size=32",
        "optimizer.lr=0.01",
        out=out,
    )
    return out


@pytest.mark.parametrize("task", ["ssl", "domaingen"])
def test_evaluate_gives_the_logged_accuracy(task, cli, tmp_path):
    result = lowland.train(*tiny(task, "erm", "model.name=cnn-4", "data.val=0.1", "steps=12"), out=tmp_path)
    printed = cli("evaluate", tmp_path).out
    assert printed.startswith(f"test accuracy {result.accuracy:.2%}, balanced accuracy {result.balanced_accuracy:.2%}")
    assert [line.split()[-1] for line in printed.splitlines() if "class" in line] == [
        f"{a:.2%}" for a in result.class_accuracy.values()
    ]


def test_balanced_and_class_accuracy_are_those_of_the_loaded_models_predictions(tmp_path):
    result = lowland.train(*tiny("domaingen", "erm", "model.name=cnn-4", "steps=12"), out=tmp_path)
    table, rows = (
        read_table(load_recipe("domaingen/digits").settings.data),
        json.loads((tmp_path / "split.json").read_text())["test"],
    )
    predicted = np.array([int(p.label) for p in lowland.load(tmp_path).predict(table.images.open(row) for row in rows)])
    truth = table.labels[rows]
    recalls = {str(digit): (predicted[truth == digit] == digit).mean() for digit in range(10)}
    assert (result.accuracy, result.class_accuracy) == ((predicted == truth).mean(), recalls)
    assert result.balanced_accuracy == pytest.approx(np.mean(list(recalls.values())))


def test_evaluate_takes_other_images_by_class_name_but_no_other_change(run, cli, refusal, tmp_path):
    write_images(tmp_path, CLASSES[2:], count=4, seed=5, size=50)
    assert "class émeu 4 100.00%" in " ".join(cli("evaluate", run, f"data.test={tmp_path}").out.split())
    assert "steps cannot change" in refusal("evaluate", run, "steps=3")


def test_evaluate_leaves_out_the_images_that_were_trained_on(run, data, cli):
    assert "Leaving out 24 images" in cli("evaluate", run, f"data.test={data}").err


def test_three_files_are_enough_to_predict_from_any_kind_of_image(run, data, tmp_path):
    for name in ("config.yaml", "split.json", "model.safetensors"):
        shutil.copy(run / name, tmp_path)
    model, path = lowland.load(tmp_path), data / "émeu" / "000.png"
    assert (model.classes, model.training) == (CLASSES, False)
    (expected,) = model.predict(path)
    assert expected.label == "émeu"
    for given in ([str(path)], Image.open(path), np.array(Image.open(path)), model.prepare([path])):
        assert model.predict(given) == [expected]


def test_a_tilde_in_an_images_path_means_what_it_does_in_a_shell(run, data, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(data))
    monkeypatch.chdir(tmp_path)
    shutil.copy(data / "émeu/000.png", "~copy.png")
    predictions = lowland.load(run).predict(["~/émeu/000.png", "~copy.png"])
    assert [each.path for each in predictions] == [str(data / "émeu/000.png"), "~copy.png"]


def test_predict_writes_the_top_classes_of_every_image_as_text(run, data, cli):
    rows = rows_of(cli("predict", run, data, data / "émeu/000.png", "--top", 2).out)
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert len(rows) == 2 * 31
    assert [row["label"] for row in rows[::2]] == ["'=cat"] * 10 + ["dog, big"] * 10 + ["émeu"] * 11
    assert float(rows[0]["confidence"]) == pytest.approx(
        lowland.load(run).predict(rows[0]["path"])[0].confidence, abs=1e-5
    )
    assert float(rows[0]["confidence"]) > float(rows[1]["confidence"])


def test_predict_goes_on_past_a_damaged_file_and_names_it(run, cli, refusal, tmp_path):
    (write_images(tmp_path, ["new"], count=2) / "new/000.png").write_bytes(b"oops")
    printed = cli("predict", run, tmp_path, code=2)
    assert [row["path"] for row in rows_of(printed.out)] == [str(tmp_path / "new/001.png")]
    assert "new/000.png (not an image" in printed.err
    assert "no file or folder" in refusal("predict", run, tmp_path / "old")
    assert "holds no run" in refusal("predict", tmp_path, tmp_path)


def test_onnxruntime_gives_our_logits_at_any_batch_size(run, data, cli, refusal, tmp_path):
    cli("export", run, "--format", "onnx", "--out", tmp_path / "pets.onnx")
    session, model = onnxruntime.InferenceSession(tmp_path / "pets.onnx"), lowland.load(run)
    images = model.prepare(data.rglob("000.png"))
    for batch in (images, images[:1]):
        np.testing.assert_allclose(session.run(None, {"images": batch.numpy()})[0], model(batch).detach(), atol=1e-4)
    about = session.get_modelmeta().custom_metadata_map
    assert (json.loads(about["classes"]), json.loads(about["preprocessing"])["size"]) == (CLASSES, [32, 32])
    assert b"site-packages" not in (tmp_path / "pets.onnx").read_bytes()
    assert "exists already" in refusal("export", run, "--format", "onnx", "--out", tmp_path / "pets.onnx")


@pytest.mark.parametrize(("name", "gray"), [("test_resnet", False), ("test_vit", False), ("test_resnet", True)])
def test_plain_timm_gives_our_logits_with_its_own_preprocessing(name, gray, data, cli, tmp_path):
    source = "digits" if gray else data
    lowland.train(
        "ssl/images",
        f"data.source={source}",
        *QUICK,
        "steps=2",
        f"model.name={name}",
        "data.image_size=32",
        out=tmp_path / "run",
    )
    cli("export", tmp_path / "run", "--format", "timm", "--out", tmp_path / "out")
    ours, theirs = (
        lowland.load(tmp_path / "run"),
        timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval(),
    )
    image = Image.open(data / "émeu/000.png").resize((70, 45)).convert("L" if gray else "RGB")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    torch.testing.assert_close(theirs(transform(image)[None]), ours(ours.prepare([image])))
    assert theirs.pretrained_cfg["label_names"] == ours.classes


def test_a_users_code_runs_only_when_trusted(cli, refusal, tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text("from tests.helpers import plain_net as net\n")
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "data", domain_folders())
    cli(
        "train",
        "domaingen/images",
        *TINY,
        "data.source=data",
        "data.test=0.8",
        "model.name=my_model:net",
        "--out",
        "run",
    )
    for command in (["evaluate"], ["predict", "data"], ["export", "--format", "onnx", "--out", "x"]):
        assert "--trust-code" in refusal(command[0], "run", *command[1:])
    assert "domain sketch" in cli("evaluate", "run", "--trust-code").out
    assert "Use --format onnx" in refusal("export", "run", "--trust-code", "--format", "timm", "--out", "x")


def test_a_damaged_or_newer_run_is_refused(run, refusal, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"0" * 100)
    assert "is damaged" in refusal("evaluate", tmp_path)
    (tmp_path / "split.json").write_text('{"format": 99}')
    assert "Upgrade Lowland" in refusal("evaluate", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert "finish it" in refusal("evaluate", tmp_path)
