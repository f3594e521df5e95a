import json
from pathlib import Path

import datasets
import pytest
from PIL import Image

import lowland
from tests.helpers import rows_of
from tests.inputs import domain_folders, write_images, write_manifest

CLASSES = ["=cat", "dog", "émeu"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(tmp_path):
    """A flat folder, in which each image has a copy. Only its name tells an image's class."""
    (tmp_path / "photos").mkdir()
    for path in write_images(tmp_path / "sorted", CLASSES, count=10).rglob("*.png"):
        for copy in ("a", "b"):
            (tmp_path / "photos" / f"{path.parent.name} {path.stem} {copy}.png").write_bytes(path.read_bytes())


def filled(rows):
    return [row | {"label": Path(row["path"]).name.split()[0]} for row in rows]


def test_from_no_label_to_a_second_round(photos, backbone, cli, refusal, tmp_path):
    printed = cli("suggest", "ssl/dinov2", "data.source=photos", *backbone, "--count", 6).out
    first = rows_of(printed)
    assert printed.startswith("path,label,predicted,confidence\n")
    assert {(row["label"], row["predicted"], row["confidence"]) for row in first} == {("", "", "")}
    assert (len(first), {row["label"] for row in filled(first)}) == (6, set(CLASSES))

    (tmp_path / "elsewhere").mkdir()
    keys = "ssl/dinov2", "data.source=elsewhere/labels.csv", "data.unlabeled=photos", *backbone
    write_manifest(tmp_path / "elsewhere/labels.csv", filled(first))
    model = lowland.load(lowland.train(*keys, out="run").path)
    second = rows_of(cli("suggest", "run", "--count", 24).out)
    assert len({row["path"][:-6] for row in first + second}) == 30  # no image twice, and no copy
    for row, (label, confidence) in zip(second, model.predict(row["path"] for row in second), strict=True):
        assert (row["label"], row["predicted"]) == ("", label.replace("=", "'="))
        assert float(row["confidence"]) == pytest.approx(confidence, abs=1e-4)
    assert "24 images have no label" in refusal("suggest", "run", "--count", 25)

    with (tmp_path / "elsewhere/labels.csv").open("a") as file:  # with its header
        file.write(write_manifest(tmp_path / "more.csv", filled(second[:3]) + second[3:5]).read_text())
    assert "19 images have no label" in refusal("suggest", "run", "--count", 20)  # two were skipped
    assert len(json.loads((lowland.train(*keys, out="again").path / "split.json").read_text())["labeled"]) == 9


def test_a_label_that_is_copied_from_predicted_names_the_same_class(photos, backbone, cli, tmp_path):
    first = filled(rows_of(cli("suggest", "ssl/dinov2", "data.source=photos", *backbone, "--count", 6).out))
    keys = "ssl/dinov2", f"data.source={write_manifest(tmp_path / 'labels.csv', first)}", "data.unlabeled=photos"
    second = rows_of(cli("suggest", lowland.train(*keys, *backbone, out="run").path, "--count", 12).out)
    write_manifest(tmp_path / "labels.csv", first + [row | {"label": row["predicted"]} for row in second])
    assert lowland.load(lowland.train(*keys, *backbone, out="again").path).classes == CLASSES


def test_images_in_a_table_are_written_out_and_test_images_are_never_picked(backbone, cli, tmp_path):
    for split, seed in (("train", 0), ("test", 1)):
        paths = sorted(write_images(tmp_path / split, CLASSES, count=3, seed=seed).rglob("*.png"))
        table = {"image": [Image.open(path).copy() for path in paths], "label": [path.parent.name for path in paths]}
        datasets.Dataset.from_dict(table).to_parquet(tmp_path / f"table/{split}.parquet")
    rows = rows_of(cli("suggest", "ssl/dinov2", "data.source=table", *backbone, "--count", 9).out)
    assert {Image.open(row["path"]).tobytes() for row in rows} == {
        Image.open(path).tobytes() for path in (tmp_path / "train").rglob("*.png")
    }


def test_picks_keep_their_domain_and_none_is_of_the_held_out_one(backbone, cli, tmp_path):
    keys = f"data.source={write_images(tmp_path / 'sites', domain_folders())}", "data.test_domain=art", *backbone
    rows = rows_of(cli("suggest", "domaingen/dinov2", *keys, "--count", 24).out)
    assert {(row["domain"], Path(row["path"]).parts[-3]) for row in rows} == {("photo", "photo"), ("sketch", "sketch")}


def test_one_labeled_class_or_one_image_is_enough(photos, backbone, cli, tmp_path):
    write_manifest(tmp_path / "labels.csv", [{"path": "photos/dog 000 a.png", "label": "dog"}])
    keys = "ssl/dinov2", "data.source=labels.csv", "data.unlabeled=photos", *backbone
    assert {row["label"] for row in filled(rows_of(cli("suggest", *keys, "--count", 4).out))} >= {"=cat", "émeu"}
    only = write_images(tmp_path, ["one"], count=1) / "one/000.png"
    assert rows_of(cli("suggest", "ssl/dinov2", "data.source=one", *backbone, "--count", 1).out)[0]["path"] == str(only)


def test_an_untrained_model_is_refused(refusal):
    assert "is untrained" in refusal("suggest", "ssl/digits", "--count", 3)
