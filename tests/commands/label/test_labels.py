import random
from pathlib import Path

import pytest
from PIL import Image

from lowland.commands.label.labels import Decision, Labels
from lowland.utils.messages import InputError
from tests.helpers import table_of
from tests.inputs import save, scene

NAMES = ["=1+1", 'a, "b"', "émeu", "NA", "-x", "0", "猫"]


@pytest.mark.parametrize("seed", range(3))
def test_after_any_changes_a_restart_and_train_read_what_was_decided(seed, tmp_path):
    draw, manifest = random.Random(seed), tmp_path / "labels.csv"
    files = [str(save(scene(place, 8), tmp_path / f"{name}.png")) for place, name in enumerate(NAMES * 2)][: len(NAMES)]
    labels = Labels(manifest, NAMES[:3])
    for step in range(30):
        classes, unused = labels.state.classes, [name for name in NAMES if name not in labels.state.classes]
        if step % 5 == 4:
            labels.undo()
        elif unused and step % 5 == 2:
            labels.rename_class(draw.choice(classes), unused[0]) if step % 2 else labels.add_class(unused[0])
        else:
            labels.decide({draw.choice(files): Decision(draw.choice([*classes, "other", ""]), "at random")})
        assert Labels(manifest, NAMES[:3]).state == labels.state
    table = table_of(manifest, no_label=[], classes=labels.state.classes)
    read = {table.name_of(row): [*table.classes, ""][label] for row, label in enumerate(table.labels)}
    assert read == {path: each.label for path, each in labels.state.decisions.items()}
    assert not any(line.startswith(("=", "-")) or ",=" in line for line in manifest.read_text("utf-8-sig").splitlines())


def test_a_renamed_class_stays_renamed_after_a_start_without_the_classes(tmp_path):
    manifest = tmp_path / "labels.csv"
    Labels(manifest, ["cta", "dog"]).rename_class("cta", "cat")
    Labels(manifest, []).decide({str(tmp_path / "1.png"): Decision("cat", "at random")})
    assert Labels(manifest, ["cta", "dog"]).state.classes == ["cat", "dog"]


def test_an_edit_in_a_spreadsheet_is_kept(tmp_path):
    labels = Labels(manifest := tmp_path / "labels.csv", ["cat"])
    labels.decide({str(tmp_path / "1.png"): Decision("cat", "at random")})
    manifest.write_text("path;label;picked\r\n1.png;dog;at random\r\n/gone/2.png;Other;\r\n", "utf-16")
    labels.decide({str(tmp_path / "3.png"): Decision("cat", "by the model")})
    assert Labels(manifest, ["cat"]).counts() == {"cat": 1, "dog": 1, "other": 1}


def test_a_spreadsheet_that_saves_an_old_copy_loses_no_label(tmp_path):
    labels = Labels(manifest := tmp_path / "labels.csv", ["cat"])
    labels.decide({str(tmp_path / "1.png"): Decision("cat", "at random")})
    old = manifest.read_bytes()
    labels.decide({str(tmp_path / "2.png"): Decision("cat", "at random")})
    manifest.write_bytes(old.replace(b"cat", b"dog"))
    labels.refreshed()
    assert Labels(manifest, ["cat"]).counts() == {"cat": 1, "dog": 1, "other": 0}
    manifest.write_text("label,path\ncat\n")
    with pytest.raises(InputError, match="line 2 has no path"):
        labels.refreshed()


@pytest.mark.parametrize("restarts", [False, True])
def test_an_old_copy_changes_only_the_rows_that_were_edited_in_it(restarts, tmp_path):
    labels = Labels(manifest := tmp_path / "labels.csv", ["cta", "007"])
    labels.decide({str(tmp_path / f"{place}.png"): Decision(name, "") for place, name in enumerate(["cta", "007"] * 3)})
    old = manifest.read_text("utf-8-sig")
    labels.decide({str(tmp_path / "1.png"): Decision("other", "")})
    labels.rename_class("cta", "cat")
    manifest.write_text(old.replace("007", "7").replace("5.png,7", "5.png,fox"))
    state = Labels(manifest, []).state if restarts else labels.refreshed()
    assert [state.decisions[str(tmp_path / f"{place}.png")].label for place in range(6)] == [
        "cat",
        "other",
        "cat",
        "007",
        "cat",
        "fox",
    ]
    assert state.classes == ["cat", "007", "fox"]


def test_labels_follow_their_photos_and_never_reach_another(tmp_path):
    files = [save(scene(seed), tmp_path / f"heap/{seed}.png") for seed in range(6)]
    labels = Labels(manifest := tmp_path / "labels.csv", list("abcdef"))
    labels.decide({str(file): Decision(name, "") for file, name in zip(files, "abcdef", strict=True)})
    files[0].rename(tmp_path / "heap/moved.png")
    save(scene(2), files[1]), save(scene(1), files[2])
    save(scene(3).rotate(90), files[3])
    save(scene(99), files[4])
    files[5].unlink()
    labels = Labels(manifest, [])
    assert labels.follow(list(map(str, (tmp_path / "heap").iterdir()))) == list(map(str, files[4:]))
    found = {Path(path).stem: each.label for path, each in Labels(manifest, []).state.decisions.items()}
    assert found == {"moved": "a", "2": "b", "1": "c", "3": "d", "5": "f"}


def test_a_manifest_of_bare_names_is_read_as_train_reads_it(tmp_path):
    file = save(scene(0), tmp_path / "heap/1.png")
    (manifest := tmp_path / "labels.csv").write_text("path,label\n1.png,cat\n")
    assert Labels(manifest, []).follow([str(file)]) == []
    assert "heap/1.png,cat" in manifest.read_text()


def test_a_class_with_labels_is_not_removed(tmp_path):
    labels = Labels(tmp_path / "labels.csv", ["cat"])
    labels.decide({str(tmp_path / "1.png"): Decision("cat", "")})
    with pytest.raises(InputError, match="has 1 label"):
        labels.rename_class("cat", "")


def test_a_class_that_is_given_later_is_added_and_all_labels_can_be_undone(tmp_path):
    labels = Labels(manifest := tmp_path / "labels.csv", ["cat"])
    labels.decide({str(tmp_path / "1.png"): Decision("cat", "at random")})
    labels.undo()
    assert Labels(manifest, ["cat", "dog"]).state == (["cat", "dog"], {})


@pytest.mark.parametrize("name", ["Cat", "cat", "OTHER", " ", "NaN", "-1", "a\0b", "'=x"])
def test_a_name_that_train_would_misread_is_refused(name, tmp_path):
    with pytest.raises(InputError):
        Labels(tmp_path / "labels.csv", ["cat"]).add_class(name)


def test_a_table_with_more_in_it_or_another_writer_is_left_alone(refusal, tmp_path):
    (manifest := tmp_path / "labels.csv").write_text(text := "path,label,patient\n1.png,cat,7\n")
    assert "would keep only" in refusal("label", tmp_path, "--out", manifest)
    assert manifest.read_text() == text
    with Labels.opened(tmp_path / "new.csv", []):
        assert "Another `lowland label`" in refusal("label", tmp_path, "--out", tmp_path / "new.csv")


def test_only_the_keys_that_the_page_sets_are_refused_as_its_own(refusal, tmp_path):
    command = "label", tmp_path, "--out", tmp_path / "labels.csv", "steps=5"
    for key in ("data.unlabeled", "data.columns.label"):
        assert f"sets {key} itself" in refusal(*command, f"{key}=a")
    assert "fits a frozen model's head" in refusal(*command, "data.unlabeled_ratio=2")


def test_a_label_that_cannot_be_written_does_not_count(tmp_path):
    labels = Labels(tmp_path / "gone/labels.csv", ["cat"])
    with pytest.raises(InputError, match="Not saved"):
        labels.decide({"/1.png": Decision("cat", "at random")})
    assert (labels.state.decisions, labels.undoable) == ({}, [])


def sheet_of(labels, **edits):
    """Returns the manifest as a spreadsheet that opens it now would save it, with these labels by file."""
    rows = {Path(path).stem: each.label for path, each in labels.state.decisions.items()} | edits
    return "path,label\n" + "".join(f"{name}.png,{label}\n" for name, label in rows.items())


@pytest.fixture
def labels(tmp_path):
    labels = Labels(tmp_path / "labels.csv", ["glass", "paper"])
    for name, label in zip("abcd", ["glass", "paper"] * 2, strict=True):
        labels.decide({str(tmp_path / f"{name}.png"): Decision(label, "")})
    return labels


def test_a_second_save_of_one_sheet_does_not_repeat_its_first_edit(labels, tmp_path):
    first, second = sheet_of(labels, a="other"), sheet_of(labels, a="other", b="other")
    labels.decide({str(tmp_path / "e.png"): Decision("glass", "")})
    labels.path.write_text(first)
    labels.decide({str(tmp_path / "a.png"): Decision("glass", "")})
    labels.path.write_text(second)
    labels.refreshed()
    assert Labels(labels.path, []).counts() == {"glass": 3, "paper": 1, "other": 1}


def test_an_old_sheet_speaks_of_a_renamed_class_by_its_old_name(labels):
    sheet = sheet_of(labels, b="glass")
    labels.rename_class("glass", "bottle")
    labels.path.write_text(sheet)
    labels.refreshed()
    assert labels.counts() == {"bottle": 3, "paper": 1, "other": 0}


def test_another_photo_from_a_fixed_camera_does_not_inherit_a_label(tmp_path):
    def shoot(seed, name):
        return str(save(Image.blend(scene(0), scene(seed), 0.1), tmp_path / f"{name}.png"))

    labels, files = Labels(tmp_path / "labels.csv", ["good"]), [shoot(seed, seed) for seed in range(1, 6)]
    labels.decide(dict.fromkeys(files, Decision("good", "")))
    shoot(9, 1), Image.open(files[1]).save(files[1], compress_level=1)
    assert labels.follow(files) == files[:1]
