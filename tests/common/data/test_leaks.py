"""Nothing that would flatter a score goes unsaid."""

import json
import shutil

import pytest
from PIL import Image

from lowland.common.stages.settle import warn_of_doubts
from tests.helpers import domain_folders, make_experiment, tiny, write_images, write_manifest


@pytest.fixture
def doubts(capsys):
    def of(task, *keys):
        capsys.readouterr()
        warn_of_doubts(make_experiment(*tiny(task, "erm", "data.labels=null", *keys)))
        return capsys.readouterr().err

    return of


@pytest.mark.parametrize("copy", ["test/cat/same.png", "test/dog/other-format.bmp", "val/cat/again.tiff"])
def test_a_copy_of_a_training_image_is_named(copy, doubts, tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        write_images(tmp_path / split, ["cat", "dog"], seed=seed)
    assert "copies" not in doubts("ssl", f"data.source={tmp_path}")
    Image.open(tmp_path / "train/cat/002.png").save(tmp_path / copy)
    said = doubts("ssl", f"data.source={tmp_path}")
    assert "1 of the 13" in said
    assert f"{copy} is of {tmp_path}/train/cat/002.png" in said


def test_so_are_copies_in_a_held_out_domain_but_not_the_images_that_are_adapted_to(doubts, tmp_path):
    keys = f"data.source={write_images(tmp_path, domain_folders())}", "data.test_domain=art"
    assert "copies" not in doubts("domaingen", *keys, "data.adapt=true")
    shutil.copytree(tmp_path / "art/cat", tmp_path / "photo/cat", dirs_exist_ok=True)
    assert "test images are copies" in doubts("domaingen", *keys)


@pytest.mark.parametrize("column", ["patient_id", "Subject", "lesionID"])
@pytest.mark.parametrize("scored_by", ["data.test=0.3", "data.val=0.3", "model.frozen=true"])
def test_a_column_that_looks_like_groups_is_named_where_a_group_is_parted(column, scored_by, doubts, tmp_path):
    paths = sorted(write_images(tmp_path, ["ill", "well"], count=12).rglob("*.png"))
    for size in (1, 4):
        rows = [{"path": path, "label": path.parent.name, column: f"P{row // size}"} for row, path in enumerate(paths)]
        keys = f"data.source={write_manifest(tmp_path / 'scans.csv', rows)}", scored_by
        assert (f"data.group={column}" in doubts("ssl", *keys)) == (size > 1)
    assert "data.group" not in doubts("ssl", *keys, f"data.group={column}")


def test_a_group_in_two_spellings_stays_together(tmp_path):
    paths = sorted(write_images(tmp_path, ["ill", "well"], count=12).rglob("*.png"))
    rows = [
        {"path": path, "label": path.parent.name, "who": f"{'Pp'[row % 2]}{row // 2}"} for row, path in enumerate(paths)
    ]
    keys = (
        f"data.source={write_manifest(tmp_path / 'a.csv', rows)}",
        "data.labels=null",
        "data.test=0.5",
        "data.group=who",
    )
    split = make_experiment(*tiny("ssl", "erm", *keys)).split
    assert not set(split.test // 2) & set(split.pool // 2)


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("domaingen", ["data.test_domain=sketch"]),
        ("domaingen", ["data.test_domain=null", "data.labels=10"]),
        ("ssl", ["data.layout=domain/class", "data.test=0.2", "data.val=0.2", "data.labels=10"]),
        ("ssl", ["data.layout=domain/class", "data.folds=3"]),
    ],
)
def test_a_skipped_file_moves_no_other_image(task, keys, tmp_path):
    def roles():
        data = f"data.source={tmp_path}", "data.skip_unreadable=true", "data.labels=null"
        return {
            role: rows.tolist() for role, rows in vars(make_experiment(*tiny(task, "erm", *data, *keys)).split).items()
        }

    write_images(tmp_path, domain_folders(), count=12)
    whole = roles()
    (tmp_path / "art/cat/003.png").write_bytes(b"damaged")
    assert roles() == {role: [row for row in rows if row != 3] for role, rows in whole.items()}


def test_a_start_that_trained_on_the_test_images_is_named_even_through_another_run(cli, tmp_path):
    def train(name, source, *keys):
        data = f"data.source={tmp_path / source}", "data.labels=null", "data.test=0.3"
        return cli("train", *tiny("ssl", "erm", *data, *keys), "--out", tmp_path / name).err

    write_images(tmp_path / "few", ["cat"], count=8), write_images(tmp_path / "few", ["dog"], count=8, seed=1)
    write_images(tmp_path / "more", ["cat"], count=14), write_images(tmp_path / "more", ["dog"], count=14, seed=1)
    write_images(tmp_path / "other", ["cat", "dog"], seed=2)
    train("monday", "few")
    assert "monday trained on" not in train("tuesday", "other", f"model.start_from={tmp_path / 'monday'}")
    for start in ("monday", "tuesday"):
        assert f"{start} trained on" in train(f"after-{start}", "more", f"model.start_from={tmp_path / start}")
    stored = json.loads((tmp_path / "monday/split.json").read_text())
    (tmp_path / "monday/split.json").write_text(json.dumps({key: stored[key] for key in stored if key != "trained_on"}))
    assert "does not say which images" in train("friday", "more", f"model.start_from={tmp_path / 'monday'}")


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("ssl", ["data.layout=domain/class", "data.test=0.2", "data.val=0.2"]),
        ("domaingen", ["data.test_domain=null"]),
        ("domaingen", ["data.test_domain=sketch"]),
    ],
)
def test_a_cut_keeps_the_copies_of_a_photo_on_one_side(task, keys, tmp_path):
    for path in list(write_images(tmp_path, domain_folders(), count=8).rglob("*.png")):
        shutil.copy(path, path.with_name(f"{path.stem}-again.png"))
        Image.open(path).save(path.with_suffix(".bmp"))
    experiment = make_experiment(*tiny(task, "erm", f"data.source={tmp_path}", "data.labels=null", *keys))
    trained, val, test = (
        {experiment.table.name_of(row).rsplit(".")[-2].removesuffix("-again") for row in rows}
        for rows in (experiment.split.pool, experiment.split.val, experiment.split.test)
    )
    assert min(len(trained), len(val), len(test)) > 0
    assert not trained & val
    assert not (trained | val) & test
