"""A run stores its table of images, and later commands go by that."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from PIL import Image

import lowland
from lowland.models.scoring import EvalLoader
from tests.helpers import fail_before, record_calls, same_bits, tiny, weights_of
from tests.inputs import write_images

KEYS = tiny("ssl", "erm", "model.name=cnn-2", "data.source=photos", "data.labels=6", "data.test=0.3", "data.val=0.2")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", ["cat", "dog"], count=10)


def rows_of_run(run):
    return pq.read_table(Path(run, "images.parquet")).to_pylist()


def add_files():
    write_images(Path("photos"), ["ant"], count=3, seed=5)
    Image.new("RGB", (9, 9)).save("photos/cat/00.png")


def test_each_image_has_a_row_with_its_place_label_and_role():
    Path("photos/cat/000.png").rename(b"photos/cat/\xff.png".decode(errors="surrogateescape"))
    Path("photos/dog/004.png").write_text("damaged")
    lowland.train(*KEYS, "data.skip_unreadable=true", out="run")
    rows, split = rows_of_run("run"), json.loads(Path("run/split.json").read_text())
    assert [row["path"] for row in rows] == [bytes(path.resolve()) for path in sorted(Path("photos").rglob("*.png"))]
    assert [row["label"] for row in rows] == ["cat"] * 10 + ["dog"] * 10
    assert [(row["role"], bool(row["fault"])) for row in rows].index((None, True)) == 14
    for role in ("labeled", "val", "test"):
        assert [number for number, row in enumerate(rows) if row["role"] == role] == sorted(split[role])
    assert lowland.evaluate("run").accuracy is not None


def test_evaluate_measure_and_soup_are_unmoved_by_files_that_were_added(cli):
    for rate in (0.01, 0.02):
        lowland.train(*KEYS, f"optimizer.lr={rate}", out=f"runs/{rate}")

    def outputs(soup):
        measured = cli("measure", "runs/0.01", "--only", "noise_trace", "--probes", 2).out
        cli("soup", "runs", "--out", soup)
        return cli("evaluate", "runs/0.01").out, measured, cli("evaluate", soup).out

    before = outputs("before")
    add_files()
    assert outputs("after") == before


def test_moved_images_are_found_by_their_content_and_only_the_test_images_are_needed(cli, refusal):
    lowland.train(*KEYS, out="run")
    before = cli("evaluate", "run").out
    Path("heap").mkdir()
    for number, row in enumerate(rows_of_run("run")):
        if row["role"] == "test":
            shutil.copy(row["path"].decode(), f"heap/{100 - number}.png")
    shutil.rmtree("photos")
    assert "There is no folder or file" in refusal("evaluate", "run")
    assert cli("evaluate", "run", "data.source=heap").out == before


def test_a_changed_test_image_is_named(refusal):
    lowland.train(*KEYS, out="run")
    path = next(row["path"].decode() for row in rows_of_run("run") if row["role"] == "test")
    Image.new("RGB", (12, 12)).save(path)
    assert f"1 of the run's images have changed or are gone, such as {path}" in refusal("evaluate", "run")


def test_after_files_are_added_the_same_command_is_refused_and_the_stored_recipe_finishes(refusal, cli, monkeypatch):
    lowland.train(*KEYS, out="unbroken")
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        cli("train", *KEYS, "--out", "run", code=1)
    add_files()
    for run in ("run", "unbroken"):
        advice = refusal("train", *KEYS, "--out", run).rpartition(": lowland ")[2].split()
        assert advice == ["train", f"{run}/config.yaml", "--out", run]
        cli(*advice)
    assert same_bits(weights_of(Path("run")), weights_of(Path("unbroken")))


def test_a_damaged_table_is_named_and_a_deleted_one_is_made_again(cli, refusal):
    lowland.train(*KEYS, out="run")
    before, path = cli("evaluate", "run").out, Path("run/images.parquet")
    content = path.read_bytes()
    for damaged in (content[:100], content[:60] + bytes([content[60] ^ 1]) + content[61:]):
        path.write_bytes(damaged)
        assert "images.parquet is damaged" in refusal("evaluate", "run")
    path.unlink()
    assert cli("evaluate", "run").out == before
    assert path.read_bytes() == content


def test_paths_in_python_find_the_features_of_the_command_line_and_stay_known(backbone, monkeypatch):
    lowland.train("ssl/dinov2", "data.source=photos", *backbone, out="first")
    loads = record_calls(monkeypatch, EvalLoader, "pixels")
    pairs = [(path, path.parent.name) for path in sorted(Path("photos").rglob("*.png"))]
    result = lowland.train("ssl/dinov2", "data.test=0.3", *backbone, labeled=pairs, out="second")
    assert not loads
    assert lowland.evaluate("second") == result
