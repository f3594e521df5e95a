"""From class names and a heap to a model, on tiny backbones. The heads' own tests are in tests/heads."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import normalize

import lowland
from lowland.heads import auto, other
from lowland.models.embedding import FeatureStore
from tests.helpers import record_calls, rows_of
from tests.inputs import COLORS, paint, write_manifest

CLASSES = ["green", "red", "tan"]


@pytest.fixture(scope="module")
def pair(clip, backbone):
    return *clip, backbone[0].replace("model.name", "model.second")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    paint(root / "labeled", CLASSES, 8, seed=1)
    paint(root / "heap", COLORS, 15, seed=2, flat=True)
    paint(root / "new", COLORS, 10, seed=3)
    paint(root / "like", CLASSES, 10, seed=4, flat=True)
    paint(root / "bright", CLASSES, 10, seed=5, light=50, flat=True)
    return root


@pytest.fixture(scope="module")
def command(pair, data):
    return "ssl/photos", *pair, f"data.source={data / 'labeled'}", f"data.unlabeled={data / 'heap'}"


@pytest.fixture(scope="module")
def result(command, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:  # an untrained backbone puts all images near each other
        patch.setattr(other, "closeness", lambda _, points, rows: other.nearest_cosine(points, rows) - 0.5)
        patch.setattr(auto.ZeroShot, "fall", property(lambda own: torch.full([len(own.logits)], torch.inf)))
        return lowland.train(*command, out=tmp_path_factory.mktemp("run"))


def test_junk_becomes_a_class_that_the_run_keeps(result, command, data, cli):
    assert lowland.load(result.path).classes == [*CLASSES, "other"]
    assert (result.head["other"], result.head["unlabeled"]) == (15, 60)
    assert lowland.evaluate(result.path, data / "new").class_accuracy == dict.fromkeys(COLORS, 1.0)
    again = cli("train", *command, "--out", result.path)
    assert "is finished" in again.err
    assert "15 of the 60 unlabeled images seem to be of no class" in again.out
    assert "largest class would be right for 33.3%" in again.out


@pytest.mark.slow
def test_a_model_without_other_is_wrong_on_junk(command, data, tmp_path):
    clean = lowland.train(*command, "model.find_other=false", out=tmp_path / "a")
    assert lowland.load(clean.path).classes == CLASSES
    assert lowland.evaluate(clean.path, data / "new").accuracy == 0.75
    tested = lowland.train(*command, "model.find_other=false", f"data.test={data / 'new'}", out=tmp_path / "b")
    assert (tested.accuracy, tested.largest_class) == (0.75, 0.25)


def test_a_folder_of_other_is_learned_wherever_its_name_sorts(pair, data, tmp_path):
    keys = f"data.source={paint(tmp_path / 'data', COLORS, 4, seed=6)}", f"data.unlabeled={data / 'heap'}"
    result = lowland.train("ssl/photos", *pair, *keys, f"data.test={data / 'new'}", out=tmp_path / "run")
    assert lowland.load(result.path).classes == ["green", "other", "red", "tan"]
    assert result.accuracy == 1


def test_a_pair_has_the_features_of_both_and_shares_their_store(
    result, clip, backbone, data, tmp_path, monkeypatch, cli
):
    added, paths, source = record_calls(monkeypatch, FeatureStore, "add"), sorted(data.glob("like/*")), data / "labeled"
    alone = [
        lowland.train(
            "ssl/dinov2", *keys, "model.patches=true", f"data.source={source}", out=tmp_path / str(place)
        ).path
        for place, keys in enumerate((clip, backbone))
    ]
    cli("predict", result.path, source)
    assert not added
    expected = torch.cat([normalize(lowland.load(run).features(paths)) for run in alone], 1)
    torch.testing.assert_close(lowland.load(result.path).features(paths), expected)


@pytest.mark.slow
def test_a_pair_exports_to_onnx_and_not_to_timm(result, data, tmp_path, cli, refusal):
    cli("export", result.path, "--format", "onnx", "--out", tmp_path / "model.onnx")
    rows, model = rows_of(cli("predict", result.path, data / "new").out), lowland.load(result.path)
    images = model.prepare([row["path"] for row in rows]).numpy()
    logits = torch.tensor(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})[0])
    assert [model.classes[label] for label in logits.argmax(1)] == [row["label"] for row in rows]
    np.testing.assert_allclose(logits.softmax(1).amax(1), [float(row["confidence"]) for row in rows], atol=1e-3)
    assert "two backbones" in refusal("export", result.path, "--format", "timm", "--out", tmp_path / "timm")


@pytest.mark.parametrize("task", ["ssl", "domaingen"])
def test_names_alone_train_a_model_whose_accuracy_is_unknown(task, pair, data, tmp_path, cli):
    (names := tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbfred \r\ngreen\r\n\r\ntan\r\n")
    keys = f"data.source={data / 'like'}", f"data.classes={names}"
    assert "accuracy is unknown" in cli("train", f"{task}/photos", *pair, *keys, "--out", tmp_path / "run").out
    assert lowland.load(tmp_path / "run").classes[:3] == CLASSES
    assert "accuracy is unknown" in cli("evaluate", tmp_path / "run", "--html", tmp_path / "page.html").out
    assert "Unlabeled images: 30" in (tmp_path / "page.html").read_text()
    assert "accuracy is unknown" in cli("predict", tmp_path / "run", data / "like").err
    assert "tan" in cli("check", f"{task}/photos", *pair, *keys).out


def test_words_stand_for_a_name_with_the_text_encoder(clip, data, tmp_path):
    def head(classes, out):
        lowland.train("ssl/clip", *clip, f"data.source={data / 'like'}", f"data.classes={classes}", out=tmp_path / out)
        return lowland.load(tmp_path / out)

    by_words, by_names = head("{St. 1: cat, St. 2: dog}", "a"), head("[cat,dog]", "b")
    assert by_words.classes == ["St. 1", "St. 2"]
    assert torch.equal(by_words.backbone.linear.weight, by_names.backbone.linear.weight)


def test_a_heap_may_hold_some_class_folders(pair, data, tmp_path, cli, refusal, backbone):
    heap = paint(shutil.copytree(data / "like", tmp_path / "heap"), ["red"], 3, seed=7)
    keys = f"data.source={heap}", "data.classes=[red,green,tan]"
    assert "3 labeled of 33" in cli("train", "ssl/photos", *pair, *keys, "--out", tmp_path / "a").err
    assert "class 'green', 'tan'" in refusal("train", "ssl/dinov2", *backbone, *keys, "--out", tmp_path / "b")
    shutil.copytree(data / "labeled/tan", heap / "tann")
    assert "lacks: 'tann'" in refusal("train", "ssl/photos", *pair, *keys, "--out", tmp_path / "b")


def test_predict_estimates_the_accuracy_only_on_like_images(result, data, cli):
    like = cli("predict", result.path, data / "like", "--accuracy", 0.8)
    assert "30 images: 10 green, 10 red, 10 tan." in cli("predict", result.path, data / "like").err
    assert sum(row["label"] != "" for row in rows_of(like.out)) > 15
    assert "should be right" in like.err
    bright = cli("predict", result.path, data / "bright", "--accuracy", 0.8)
    assert "look unlike" in bright.err
    assert "should be right" not in bright.err
    assert [row["label"] for row in rows_of(bright.out)] == [""] * 30
    assert all(row["label"] for row in rows_of(cli("predict", result.path, data / "bright").out))


def test_the_page_and_tensorboard_show_a_frozen_run(result, tmp_path, cli):
    cli("evaluate", result.path, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Images of no class: 15" in page
    assert page.split('id="junk"')[1].split("</section>")[0].count("/other-2-") == 15
    board = EventAccumulator(str(result.path)).Reload()
    assert board.Scalars("accuracy/cross-validated")[0].value == pytest.approx(result.cross_validation["accuracy"])
    assert "confusion/cross-validated/text_summary" in board.Tags()["tensors"]


def test_suggest_offers_neither_junk_nor_what_was_skipped(result, pair, data, tmp_path, cli):
    picks = rows_of(cli("suggest", result.path, "--count", 20).out)
    assert not [row for row in picks if "/other-" in row["path"]]
    write_manifest(tmp_path / "skipped.csv", picks)
    keys = f"data.source={tmp_path / 'skipped.csv'}", f"data.unlabeled={data / 'heap'}"
    more = rows_of(cli("suggest", "ssl/photos", *pair, *keys, "--count", 40).out)
    assert len({row["path"] for row in picks + more}) == 60


@pytest.mark.parametrize("task", ["ssl", "domaingen"])
def test_dann_adapts_to_plain_folders(task, backbone, data, tmp_path, refusal):
    source = paint(tmp_path / "data" / ("old" if task == "domaingen" else ""), CLASSES, 3, seed=8)
    keys = f"{task}/dinov2", *backbone, f"data.source={tmp_path / 'data'}", "data.adapt=true", "method=dann", "steps=2"
    assert "data.unlabeled" in refusal("train", *keys, "--out", tmp_path / "run")
    result = lowland.train(*keys, f"data.unlabeled=[{data / 'like'},{data / 'bright'}]", out=tmp_path / "run")
    assert any("domain" in key for key in result.history[-1])
    assert len(json.loads((result.path / "split.json").read_text())["unlabeled"]) == 60 + len(list(source.glob("*/*")))


def test_two_domains_are_enough_to_choose_a_head(backbone, data, tmp_path):
    for seed, domain in enumerate("ab", 10):
        paint(tmp_path / "data" / domain, CLASSES, 2, seed)
    keys = f"data.source={tmp_path / 'data'}", f"data.unlabeled={data / 'like'}"
    assert lowland.train("domaingen/dinov2", *backbone, *keys, out=tmp_path / "run").cross_validation["accuracy"] == 1


def test_photos_mixes_no_devices(gpu, command, data, tmp_path, cli, monkeypatch):
    labeled = paint(tmp_path / "data", ["red", "green", "other"], 2, seed=9)
    monkeypatch.setattr(auto, "names_work", lambda *_: True)
    cli("train", *command, f"data.source={labeled}", "data.classes=[red,green,tan]", "--out", tmp_path / "run")
    assert len(rows_of(cli("predict", tmp_path / "run", data / "bright").out)) == 30
    assert len(rows_of(cli("suggest", tmp_path / "run", "--count", 2).out)) == 2


def test_labels_of_some_classes_give_no_accuracy_and_need_names_that_work(
    pair, data, tmp_path, cli, refusal, monkeypatch
):
    keys = *pair, f"data.source={paint(tmp_path / 'two', ['red', 'green'], 6, seed=7)}", "data.classes=[red,green,tan]"
    monkeypatch.setattr(auto, "names_work", lambda *_: True)
    printed = cli("train", "ssl/photos", *keys, "--out", tmp_path / "a")
    assert ("no image is labeled as tan" in printed.err, "%" in printed.out.splitlines()[0]) == (True, False)
    assert "has none" in refusal("predict", tmp_path / "a", data / "like", "--accuracy", 0.9)
    monkeypatch.setattr(auto, "names_work", lambda *_: False)
    assert "tell the model little" in refusal("train", "ssl/photos", *keys, "--out", tmp_path / "b")


def test_every_command_takes_a_run_with_no_labels_or_says_why_not(pair, data, tmp_path, cli, refusal):
    keys = *pair, "data.classes=[red,green]"
    heap = f"data.source={data / 'like'}"
    cli("sweep", "ssl/photos", *keys, heap, "--out", tmp_path / "a")
    assert "no loss to measure" in refusal("measure", tmp_path / "a")
    assert "no image has a label" in refusal(
        "train", "ssl/photos", *keys, heap, "data.test=0.2", "--out", tmp_path / "b"
    )
    cli(
        "train",
        "ssl/photos",
        *keys,
        f"data.source={paint(tmp_path / 'one', ['red'], 1, 0, flat=True)}",
        "--out",
        tmp_path / "b",
    )
    for seed in (1, 2):
        paint(tmp_path / f"sites/{seed}a", ["red"], 3, seed, flat=True)
    assert "no labeled domain" in refusal(
        "sweep", "domaingen/photos", *keys, f"data.source={tmp_path / 'sites'}", "--out", tmp_path / "c"
    )
