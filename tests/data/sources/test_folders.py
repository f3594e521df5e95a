import json
import shutil
import unicodedata

import pytest

import lowland
from lowland.utils.messages import InputError
from tests.helpers import make_experiment, table_of, tiny
from tests.inputs import domain_folders, write_images


def test_a_folder_as_people_keep_it_is_the_same_data(tmp_path):
    clean, kept = (write_images(tmp_path / name, ["big cat", "émeu"]) for name in ("clean", "kept"))
    (kept / "big cat/001.png").rename(kept / "big cat/001 é.PNG")
    (kept / "big cat/002.png").unlink(), (kept / "big cat/002.png").symlink_to(clean / "big cat/002.png")
    shutil.rmtree(kept / "émeu"), (kept / unicodedata.normalize("NFD", "émeu")).symlink_to(clean / "émeu")
    (kept / "big cat/again").symlink_to(kept)
    write_images(kept, ["__MACOSX/big cat", ".ipynb_checkpoints", "big cat/.thumbnails"])
    for junk in ("README.txt", ".DS_Store", "big cat/._000.png", "big cat/Thumbs.db", "big cat/notes"):
        (kept / junk).write_text("junk")
    assert table_of(kept).fingerprint == table_of(clean).fingerprint


def test_parts_above_the_classes_are_found_in_any_case(tmp_path):
    write_images(tmp_path, ["Train/cat", "Train/dog", "validation/dog", "TEST/cat", "unlabeled/a/b"], count=2)
    table = table_of(tmp_path)
    assert [table.labels[table.rows(part)].tolist() for part in ("val", "test", "unlabeled")] == [
        [1, 1],
        [0, 0],
        [-1, -1],
    ]


def test_the_folder_above_the_right_one_is_refused_until_the_layout_is_named(tmp_path):
    write_images(tmp_path, ["labeled/cat", "labeled/dog", "rest"])
    with pytest.raises(InputError, match="labeled/cat lies within the class 'labeled'"):
        table_of(tmp_path)
    assert table_of(tmp_path, layout="class").classes == ["labeled", "rest"]


def test_train_can_be_a_class(tmp_path):
    assert table_of(write_images(tmp_path, ["bus", "train"])).classes == ["bus", "train"]


def test_any_parts_name_can_be_a_class_once_the_layout_is_named(tmp_path):
    assert table_of(write_images(tmp_path, ["invalid", "valid"]), layout="class").classes == ["invalid", "valid"]


def test_a_class_name_that_is_not_text_is_refused(tmp_path):
    write_images(tmp_path, ["cat", "dog"]).joinpath("dog").rename(tmp_path / "caf\udce9")
    with pytest.raises(InputError, match="is not in UTF-8"):
        table_of(tmp_path)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (domain_folders(), "the classes are unclear"),
        (["train/cat", "train/dog", "test/cat", "extra/cat"], "unclear what the folders"),
        (["cat", "dog", "test/cat", "test/dog"], "unclear what the folders"),
        (["train/cat", "train/dog", "test1"], "unclear what the folders"),
        (["cat", "dog", "."], "Labeled images belong in"),
        (["cat"], "at least 2 classes"),
        ([], "no images"),
    ],
)
def test_a_folder_that_is_unclear_says_why(folders, message, tmp_path):
    with pytest.raises(InputError, match=message):
        table_of(write_images(tmp_path, folders))


@pytest.mark.parametrize(
    ("layout", "classes"), [("class", ["art", "photo", "sketch"]), ("domain/class", ["cat", "dog"])]
)
def test_the_layout_settles_it(layout, classes, tmp_path):
    assert table_of(write_images(tmp_path, domain_folders()), layout=layout).classes == classes


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "truncated"),
        (lambda path: path.write_text("<html>"), "not an image"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "No such file"),
        (lambda path: path.write_bytes(b"P6 14000 12600 255 "), "over the limit of 175,000,000 pixels"),
        (lambda path: path.write_bytes(b"P6 90000 90000 255 "), "over the limit of 175,000,000 pixels"),
    ],
)
def test_a_damaged_image_is_named_before_training(spoil, cause, refusal, tmp_path):
    spoil(write_images(tmp_path / "data", ["cat", "dog"]) / "dog/002.png")
    message = refusal("train", *tiny("ssl", "erm", f"data.source={tmp_path / 'data'}"), "--out", tmp_path / "run")
    assert all(words in message for words in ("dog/002.png", cause, "data.skip_unreadable=true"))


def test_a_skipped_image_is_recorded_and_has_no_role(tmp_path):
    (write_images(tmp_path / "data", ["cat", "dog"]) / "cat/002.png").write_text("")
    overrides = (f"data.source={tmp_path / 'data'}", "data.labels=null", "data.skip_unreadable=true")
    assert lowland.train(*tiny("ssl", "erm", *overrides), out=tmp_path / "run").accuracy is None
    split = json.loads((tmp_path / "run/split.json").read_text())
    assert split["labeled"] == split["unlabeled"] == [0, 1, *range(3, 12)]
    assert split["skipped"][0].startswith(f"{tmp_path}/data/cat/002.png (")


def test_a_cached_scan_notices_a_changed_file(tmp_path, monkeypatch):
    first = table_of(write_images(tmp_path, ["cat", "dog"])).fingerprint
    with monkeypatch.context() as patch:
        patch.delattr("lowland.data.images.decode")
        assert table_of(tmp_path).fingerprint == first
    (tmp_path / "cat/000.png").write_text("")
    for _ in ("scanned", "cached"):
        with pytest.raises(InputError, match=r"cat/000\.png"):
            table_of(tmp_path)


def test_copies_of_test_images_never_join_the_unlabeled_pool(tmp_path):
    write_images(tmp_path / "labeled", ["cat", "dog"], count=5), write_images(tmp_path, ["rest/a", "rest/b/c"], seed=1)
    experiment = make_experiment("ssl/images", f"data.source={tmp_path / 'labeled'}", f"data.unlabeled={tmp_path}")
    hashes, split = experiment.table.hashes, experiment.split
    assert (len(split.test), len(split.pool)) == (2, 8 + 12)
    assert not set(hashes[split.test]) & set(hashes[split.pool])
