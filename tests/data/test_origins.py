"""Images that share an origin never stand on both sides of a score."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import lowland
from lowland.data.benchmarks import SIZES
from lowland.data.origins import Pairs, standing_out
from lowland.run.stages.settle import warn_of_doubts
from lowland.utils.messages import InputError
from tests.helpers import make_experiment, table_of, tiny
from tests.inputs import domain_folders, save, scene, write_images, write_manifest


def cropped(image, random, least=0.82):
    (width, height), (x, y) = random.uniform(least, 0.97, 2), random.uniform(0, 1, 2)
    left, top = x * (1 - width), y * (1 - height)
    return image.crop(tuple(image.width * np.array([left, top, left + width, top + height])))


COPIES = {
    "resized": lambda image, random: image.resize(random.integers(24, 100, 2).tolist()),
    "compressed": lambda image, random: image,
    "cropped": cropped,
    "mirrored": lambda image, random: ImageOps.mirror(image),
    "upside down": lambda image, random: ImageOps.flip(image),
    "turned": lambda image, random: image.rotate(90 * random.integers(1, 4)),
    "tilted": lambda image, random: image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR),
    "darker": lambda image, random: ImageEnhance.Brightness(cropped(image, random, 0.9)).enhance(0.7),
    "gray": lambda image, random: image.convert("L"),
}


def experiment_on(source, *keys, task="ssl"):
    return make_experiment(*tiny(task, "erm", f"data.source={source}", "data.labels=null", *keys))


def roles_of(experiment, origin_of):
    split, name_of = experiment.split, experiment.table.name_of
    return [{origin_of(name_of(row)) for row in rows} for rows in (split.training, split.val, split.test)]


def assert_apart(trained, val, test):
    assert trained
    assert val or test
    assert not trained & val
    assert not (trained | val) & test


@pytest.mark.parametrize("seed", range(4))
def test_planted_near_copies_of_every_kind_never_cross_a_split(seed, tmp_path):
    random, scene_of = np.random.default_rng(seed), {}
    for number in range(36):
        original = scene([seed, number])
        for image in (original, *(COPIES[kind](original, random) for kind in random.choice(list(COPIES), 2))):
            place = (
                f"{random.choice(['art', 'photo', 'sketch'])}/{('cat', 'dog')[number % 2]}/{random.integers(1e9)}.jpg"
            )
            scene_of[str(save(image, tmp_path / place))] = number
    table = table_of(tmp_path, layout="domain/class")
    assert (
        len(set(table.origins))
        == len({(each, scene_of[table.name_of(row)]) for row, each in enumerate(table.origins)})
        == 36
    )
    for task, *keys in (
        ("ssl", "data.layout=domain/class", "data.test=0.2", "data.val=0.2"),
        ("ssl", "data.layout=domain/class", "data.folds=3", "data.val=0.2"),
        ("domaingen", "data.test_domain=null"),
        ("domaingen", "data.test_domain=art", "data.val=0.4"),
    ):
        assert_apart(*roles_of(experiment_on(tmp_path, *keys, f"seed={seed}", task=task), scene_of.get))


def test_the_frames_of_a_slow_pan_are_one_origin_however_many_they_are(tmp_path):
    for video in range(8):
        for frame in range(16):
            save(scene(video, 96).crop((frame, 0, frame + 80, 80)), tmp_path / f"{video % 2}/{video}-{frame}.jpg")
    assert np.unique(table_of(tmp_path).origins, return_counts=True)[1].tolist() == [16] * 8


def test_parts_that_all_look_alike_on_a_belt_are_no_copies(tmp_path):
    random = np.random.default_rng(0)
    for number in range(40):
        pixels = np.asarray(scene(number % 2)) * 0.9 + random.uniform(0, 20, (64, 64, 3))
        save(Image.fromarray(pixels.astype(np.uint8)), tmp_path / f"{number % 2}/{number}.png")
    assert np.bincount(table_of(tmp_path).origins).max() < 5


def test_images_that_shade_into_each_other_leave_no_gap_and_a_pair_that_stands_out_does():
    chain = [(row, row + 1, 0.01 * 1.3**row) for row in range(9)]
    first, second, difference = map(np.array, zip(*chain, (20, 21, 0.002), (21, 3, 0.02), strict=True))
    assert set(standing_out(Pairs(first, second, difference), np.zeros(30, int)).ravel()) == {20, 21}


def test_a_copy_in_a_given_test_folder_leaves_the_training_images_before_labels_are_drawn(tmp_path, capsys):
    for number in range(24):
        save(scene(number), tmp_path / f"{'train' if number < 16 else 'test'}/{number % 2}/{number}.png")
    for number in range(6):
        save(scene(number).resize((40, 40)), tmp_path / f"test/{number % 2}/small-{number}.jpg")
    warn_of_doubts(experiment := experiment_on(tmp_path, "data.labels=8"))
    assert [len(getattr(experiment.split, role)) for role in ("labeled", "pool", "test")] == [8, 10, 14]
    assert (
        "12 images that share an origin (copies) on one side of every score, in groups of up to 2. That leaves out 6."
        in capsys.readouterr().err
    )
    with pytest.raises(InputError, match="Every training image of class '0' shares an origin"):
        experiment_on(tmp_path / "train", f"data.test={tmp_path / 'train'}")


def test_a_file_that_is_also_in_the_unlabeled_folder_is_no_copy_of_itself(tmp_path, capsys):
    for number in range(8):
        save(scene(number), tmp_path / f"labeled/{number % 2}/{number}.png")
    warn_of_doubts(experiment_on(tmp_path / "labeled", f"data.unlabeled={tmp_path}"))
    assert "share an origin" not in capsys.readouterr().err


def test_a_copy_of_a_benchmark_keeps_its_published_split(tmp_path, monkeypatch):
    write_images(tmp_path, ["train/cat", "train/dog"]), shutil.copytree(tmp_path / "train", tmp_path / "test")
    monkeypatch.setitem(SIZES, "stand-in", (12, 12, 2))
    assert len(experiment_on(tmp_path).split.labeled) == 12


@pytest.mark.parametrize(
    "column", ["patient_id", "Subject", "lesionID", "video", "cow_id", "StudyInstanceUID", "field_id"]
)
@pytest.mark.parametrize("keys", [["data.test=0.3", "data.val=0.3"], ["data.folds=3"]])
def test_a_column_that_names_origins_is_found_and_kept_to(column, keys, tmp_path):
    paths = sorted(write_images(tmp_path, ["ill", "well"], count=24).rglob("*.png"))
    origins = {str(path): f"P{row // 4}" for row, path in enumerate(paths)}
    rows = [{"path": path, "label": path.parent.name, column: origins[str(path)]} for path in paths]
    source = write_manifest(tmp_path / "scans.csv", rows)
    assert_apart(*roles_of(experiment_on(source, *keys), origins.get))
    assert len(set(table_of(source, group=None).origins)) == 48


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("animal", lambda row: "ab"[row % 2]),
        ("annotator_id", lambda row: row // 2),
        ("subject_id", lambda row: row // 12),
    ],
)
def test_a_column_of_kinds_of_annotators_or_of_the_classes_is_no_origin(column, cell, tmp_path):
    paths = sorted(write_images(tmp_path, ["ill", "well"], count=12).rglob("*.png"))
    rows = [{"path": path, "label": path.parent.name, column: cell(row)} for row, path in enumerate(paths)]
    assert len(set(table_of(write_manifest(tmp_path / "a.csv", rows)).origins)) == 24


@pytest.mark.parametrize(
    ("name", "origins"),
    [
        ("patient_{origin}/{number}.png", 6),
        ("IMG_{origin}_jpg.rf.{number:032x}.jpg", 6),
        ("exam {origin}.mp4_frame{number}.jpg", 6),
        ("walk{origin}-frame-{number}.png", 6),
        ("person{origin}_virus_{number}.jpeg", 6),
        ("IMG_2020_{origin}_BURST00{number}.jpg", 6),
        ("frame_{origin}{number}.png", 18),
        ("scan_{origin}_{number}.png", 18),
    ],
)
def test_folders_and_files_whose_names_tell_an_origin(name, origins, tmp_path):
    for origin in range(6):
        for number in range(3):
            save(scene([origin, number]), tmp_path / str(origin % 2) / name.format(origin=origin, number=number))
    assert len(set(table_of(tmp_path).origins)) == origins


def test_evaluate_leaves_out_what_shares_an_origin_with_a_training_image(cli, refusal, tmp_path):
    def listed(name, numbers, size):
        rows = [
            {"path": save(scene(each, size), tmp_path / f"{name}/{each}.jpg"), "label": each % 2, "patient": each // 3}
            for each in numbers
        ]
        return write_manifest(tmp_path / f"{name}.csv", rows)

    first, later = listed("first", range(16), 64), listed("later", range(10, 30), 48)
    lowland.train(*tiny("ssl", "erm", f"data.source={first}", "data.labels=null"), out=tmp_path / "run")
    assert "Leaving out 8 images" in cli("evaluate", tmp_path / "run", f"data.test={later}", "--trust-code").err
    folders = [save(ImageOps.mirror(scene(each)), tmp_path / f"mirrored/{each % 2}/{each}.png") for each in range(6)]
    mirrored = f"data.test={folders[0].parents[1]}"
    assert "trained on all these" in refusal("evaluate", tmp_path / "run", mirrored, "--trust-code")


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


def test_nothing_is_scored_that_a_start_has_trained_on_even_through_another_run(refusal, tmp_path):
    def keys(source, *more):
        return tiny("ssl", "erm", f"data.source={tmp_path / source}", "data.labels=null", *more)

    def names(run, role):
        rows = json.loads((tmp_path / run / "split.json").read_text())[role]
        return {table_of(tmp_path / "more").name_of(row).rsplit("/")[-1] for row in rows}

    for number in range(36):
        save(scene(number, 48), tmp_path / f"more/{number % 2}/{number}.jpg")
        save(
            scene(number + 100 * (number >= 16)),
            tmp_path / f"{'few' if number < 16 else 'other'}/{number % 2}/{number}.png",
        )
    lowland.train(*keys("few"), out=tmp_path / "monday")
    lowland.train(*keys("other", f"model.start_from={tmp_path / 'monday'}"), out=tmp_path / "tuesday")
    for start in ("monday", "tuesday"):
        starting = f"model.start_from={tmp_path / start}"
        lowland.train(*keys("more", "data.test=0.3", starting), out=tmp_path / f"cut-{start}")
        assert len(tested := names(f"cut-{start}", "test")) == 12
        assert not tested & {f"{number}.jpg" for number in range(16)}
        frozen = lowland.train(*keys("more", "model.frozen=true", starting), out=tmp_path / f"frozen-{start}")
        assert frozen.cross_validation["images"] == 20
        given = keys("other", f"data.test={tmp_path / 'few'}", starting)
        assert f"{start} trained on 16" in refusal("train", *given, "--out", tmp_path / "no")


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


def listed(path, numbers, **columns):
    """A manifest of one scene for each number. Each column is a function of that number."""
    rows = [{"path": save(scene(each, 24), path.parent / f"all/{each}.png"), "label": each % 2} for each in numbers]
    cells = [{name: cell(each) for name, cell in columns.items()} for each in numbers]
    return write_manifest(path, [row | own for row, own in zip(rows, cells, strict=True)])


@pytest.mark.parametrize(("first", "second"), [("PatientID", "patient_id"), ("Patient No", "patient"), ("MRN", "mrn")])
def test_a_patient_is_known_in_another_table_that_spells_the_column_and_the_number_otherwise(first, second, tmp_path):
    train = listed(tmp_path / "train.csv", range(24), **{first: lambda each: f"{each // 4:03}"})
    test = listed(tmp_path / "test.csv", range(100, 104), **{second: lambda each: each % 2})
    experiment = make_experiment(*tiny("ssl", "erm", f"data.source={train}", f"data.test={test}", "data.labels=null"))
    assert experiment.split.pool.tolist() == list(range(8, 24))


def test_evaluate_knows_the_patients_of_a_set_that_has_one_in_each_class(refusal, tmp_path):
    train = listed(tmp_path / "train.csv", range(24), subject=lambda each: each % 6)
    lowland.train(*tiny("ssl", "erm", f"data.source={train}", "data.labels=null"), out=tmp_path / "run")
    later = listed(tmp_path / "later.csv", range(100, 108), subject=lambda each: each % 2)
    assert "trained on all these" in refusal("evaluate", tmp_path / "run", f"data.test={later}", "--trust-code")


@pytest.mark.parametrize(("column", "origins"), [("video", 2), ("person", 12), ("has_person", 12), ("is_video", 12)])
def test_one_video_of_each_class_is_an_origin_but_a_person_to_recognize_or_a_flag_is_not(column, origins, tmp_path):
    cell = (lambda each: each // 6) if "_" in column else (lambda each: each % 2)
    assert len(set(table_of(listed(tmp_path / "all.csv", range(12), **{column: cell})).origins)) == origins


@pytest.mark.parametrize(
    "edit",
    [
        lambda image: image.rotate(25, Image.Resampling.BILINEAR),
        lambda image: image.crop((0, 0, 48, 64)),
        lambda image: image.crop((0, 14, 64, 50)),
        lambda image: ImageOps.pad(image, (114, 64)),
    ],
)
def test_a_copy_of_another_shape_or_at_a_steep_tilt_is_found(edit, tmp_path):
    for number in range(10):
        save(scene(number), tmp_path / f"{number % 2}/{number}.png")
        save(edit(scene(number)), tmp_path / f"{number % 2}/{number}-edited.png")
    assert 10 <= len(set(table_of(tmp_path).origins)) <= 11
