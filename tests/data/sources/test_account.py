"""Everything under a source is used, left out for a stated reason, or refused by its name."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from lowland.data.reading import left_out, read_table
from lowland.data.settings import DataSettings
from lowland.data.sources.base import Categories
from lowland.data.sources.listing import Account
from lowland.utils.messages import InputError
from tests.helpers import table_of, tiny
from tests.inputs import domain_folders, save, scene, write_images, write_manifest

MASK = Image.fromarray(np.pad(np.full((8, 8), 255, np.uint8), 8))


def labels_of(table):
    return Categories(table.labels, table.classes).texts()


@pytest.mark.parametrize("seed", range(12))
def test_every_file_of_a_random_tree_is_used_or_accounted_for(seed, tmp_path):
    random, photos = np.random.default_rng(seed), set()
    splits = [["train", "test"], [""]][seed % 2]
    for number, folder in enumerate(tmp_path / split / name for split in splits for name in ("cat", "dog") * 3):
        photos.add(photo := save(scene([seed, number], 24), folder / f"p{number}.{random.choice(['png', 'jpg'])}"))
        others = [f"@eaDir/{photo.name}/THUMB.jpg", f"._{photo.name}.png", ".ipynb_checkpoints/a.png", "#recycle/b.png"]
        others += ["../$RECYCLE.BIN/S-1/c.png", "../System Volume Information/d.png", "thumbnails/e.jpg"]
        for name in random.choice(others, 2):
            save(scene(0, 8), folder / name)
        for name in random.choice([f"p{number}_mask.png", f"masks/p{number}.png", f"p{number}_seg_2.png"], 1):
            save(MASK, folder / name)
        for name in random.choice(["Thumbs.db", f"p{number}.xml", f"p{number}.dng", "notes", "../README.txt"], 2):
            (folder / name).write_text("words")
    table = read_table(DataSettings(source=str(tmp_path)), account=(account := Account()))
    assert set(map(table.name_of, range(len(table.labels)))) == set(map(str, photos))
    assert table.classes == ["cat", "dog"]
    stated = {path for paths in left_out(account, table).values() for path in paths}
    for path in filter(lambda each: each.is_file(), tmp_path.rglob("*")):
        assert (path in photos) != bool(stated & set(map(str, [path, *path.parents]))), path


def test_masks_in_a_folder_beside_the_splits_are_left_out_and_photos_of_masks_are_not(tmp_path):
    for number in range(6):
        for place in ("train/mask/{}.png", "train/no_mask/{}.png", "test/mask/{}_mask.png"):
            save(scene(list(place.format(number).encode())), tmp_path / place.format(number))
        save(MASK, tmp_path / f"ground_truth/mask/{number}_mask.png")
    table = table_of(tmp_path)
    assert (table.classes, len(table.labels)) == (["mask", "no_mask"], 18)


def test_predict_has_one_row_of_three_cells_for_each_photo(cli, tmp_path):
    write_images(tmp_path / "photos", ["cat", "dog"])
    cli("train", *tiny("ssl", "erm", f"data.source={tmp_path / 'photos'}", "data.labels=4"), "--out", tmp_path / "run")
    photo = save(scene(0), tmp_path / "new/first\r.png")
    save(scene(0, 8), tmp_path / "new/@eaDir/THUMB.jpg"), save(MASK, tmp_path / "new/first\r_mask.png")
    printed = cli("predict", tmp_path / "run", tmp_path / "new", "--trust-code").out
    assert pd.read_csv(io.StringIO(printed, newline=""))["path"].tolist() == [str(photo)]


@pytest.mark.parametrize(
    "word", ["no_label", "unlabeled", "Unlabelled", "_unsorted", "not labeled", "to-label", "TODO"]
)
def test_a_word_for_no_label_is_no_class_as_a_folder_or_in_a_cell(word, tmp_path):
    paths = sorted(write_images(tmp_path / "photos", ["cat", "dog", word], count=2).rglob("*.png"))
    listed = write_manifest(tmp_path / "a.csv", [{"path": path, "label": path.parent.name} for path in paths])
    for source in (tmp_path / "photos", listed):
        assert sorted(labels_of(table_of(source))) == ["", "", "cat", "cat", "dog", "dog"]
        assert word in table_of(source, no_label=[]).classes


@pytest.mark.parametrize("word", ["NA", "None", "unknown", "?", "null"])
def test_a_word_that_may_be_a_class_is_refused_with_the_key_for_each_meaning(word, tmp_path):
    write_images(tmp_path, ["cat", "dog", word], count=2)
    with pytest.raises(InputError, match=r"could be a class.*data.no_label=\[\]"):
        table_of(tmp_path)
    assert (len(table_of(tmp_path, no_label=[]).classes), table_of(tmp_path, no_label=[word]).classes) == (
        3,
        ["cat", "dog"],
    )


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("metadata.csv", "file_name,label\ncat/000.png,in\ncat/001.png,out", "other labels"),
        ("fixed.csv", "path,label\ncat/000.png,dog\ndog/000.png,cat", "other labels"),
        ("official.csv", "path,label,split\ncat/000.png,cat,train\ndog/000.png,dog,test", "among the test images"),
        ("lists/testing_list.txt", "../cat/000.png\n../dog/000.png", "among the test images"),
        ("who.csv", "path,label,patient\ncat/000.png,cat,1\ndog/000.png,dog,1", "column 'patient'"),
        ("odd.json", '{"a": {"b": ["cat/000.png", "cat/001.png"]}}', "in a form that is not read"),
        ("labels.csv.gz", "", "in a form that is not read"),
        ("same.csv", "path,label\ncat/000.png,cat\ndog/000.png,dog", None),
        ("numbers.txt", "cat/000.png 0\ndog/000.png 1", None),
        ("credits.csv", "photographer\nAnn", None),
    ],
)
def test_a_table_that_knows_more_than_the_folders_is_refused_until_one_of_them_is_named(name, content, said, tmp_path):
    (table := write_images(tmp_path, ["cat", "dog"]) / name).parent.mkdir(exist_ok=True)
    table.write_text(content)
    if said:
        with pytest.raises(InputError, match=f"{name} .*{said}.*data.layout=class"):
            table_of(tmp_path)
    assert len(table_of(tmp_path, layout="class" if said else None).labels) == 12


def test_two_columns_that_could_be_the_label_are_refused_unless_they_tell_the_same_classes(tmp_path):
    paths = sorted(write_images(tmp_path, ["cat", "dog"]).rglob("*.png"))
    rows = [{"image": path, "species": path.parent.name, "class_id": row // 6} for row, path in enumerate(paths)]
    assert table_of(write_manifest(tmp_path / "a.csv", rows)).classes == ["cat", "dog"]
    with pytest.raises(InputError, match="any of species, target could be the label"):
        table_of(write_manifest(tmp_path / "a.csv", [row | {"target": place % 3} for place, row in enumerate(rows)]))


def archived(root, name, kind):
    """Packs other images, which have the same names."""
    return shutil.make_archive(root / name, kind, write_images(root.parent / "packed", ["fox"], size=16))


def frame_of(root, **columns):
    return pd.DataFrame({"path": [str(path) for path in sorted(root.rglob("*.png"))]} | columns)


def test_a_parquet_file_of_other_things_changes_nothing(tmp_path):
    save(MASK, write_images(tmp_path, ["cat", "dog"]) / "cat/000_mask.png")
    pd.DataFrame({"embedding": [[0.5, 1.0]]}).to_parquet(tmp_path / "embeddings.parquet")
    assert len(table_of(tmp_path).labels) == 12


def test_a_layout_that_only_names_the_domains_does_not_hide_a_table(tmp_path):
    frame_of(write_images(tmp_path, domain_folders()), label="dog").to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(InputError, match=r"other labels.*move the table away"):
        table_of(tmp_path, layout="domain/class")


@pytest.mark.parametrize("rival", ["corrected_label", "class", "diagnosis"])
def test_a_column_named_label_does_not_win_over_one_that_contradicts_it(rival, tmp_path):
    frame = frame_of(write_images(tmp_path, ["cat", "dog"]), label=["cat"] * 6 + ["dog"] * 6)
    frame.assign(**{rival: list("aaabbbcccddd")}).to_csv(tmp_path / "finer.csv", index=False)
    assert table_of(tmp_path / "finer.csv").classes == ["cat", "dog"]
    frame.assign(**{rival: ["dog", *frame["label"][1:]]}).to_csv(tmp_path / "other.csv", index=False)
    with pytest.raises(InputError, match=f"any of label, {rival} could be the label"):
        table_of(tmp_path / "other.csv")


def test_annotations_that_differ_are_refused_unless_one_is_the_ground_truth(tmp_path):
    tasks = [studio(f"{number}.png", label) for number, label in enumerate(["cat", "dog"])]
    for number in range(2):
        save(scene(number, 16), tmp_path / f"{number}.png")
    tasks[0]["annotations"].append(tasks[1]["annotations"][0])
    (tmp_path / "a.json").write_text(json.dumps(tasks))
    with pytest.raises(InputError, match=r"0\.png differ: cat, dog"):
        table_of(tmp_path / "a.json")
    tasks[0]["annotations"][0]["ground_truth"] = True
    (tmp_path / "a.json").write_text(json.dumps(tasks))
    assert labels_of(table_of(tmp_path / "a.json")) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda root: (root / "zebra").symlink_to(root / "gone"), "zebra is a link that leads nowhere"),
        (lambda root: (root / "cat/x.jpg").symlink_to(root / "gone"), "Cannot read .*x.jpg"),
        (lambda root: archived(root, "fox", "zip"), "fox.zip is an archive"),
        (lambda root: archived(root, "shard-000", "tar"), "shard-000.tar is an archive"),
        (lambda root: (root / "fox.7z").touch(), "fox.7z is an archive"),
        (lambda root: write_images(root, ["crooked_label", "no_label"]), "'no_label' could be a class"),
        (lambda root: frame_of(root, label="dog").to_parquet(root / "labels.parquet"), "other labels"),
        (lambda root: pd.DataFrame({"image": [b"x"]}).to_parquet(root / "more.parquet"), "images in .*more.parquet"),
        (lambda root: (root / "cat/x.dcm").touch(), "x.dcm is an image that cannot be read"),
        (lambda root: write_images(root / "photos", ["cat", "dog"]), "photos/photos has the same folders again"),
    ],
)
def test_what_cannot_be_used_is_refused_by_its_name(spoil, said, tmp_path):
    spoil(root := write_images(tmp_path / "photos", ["cat", "dog"]))
    with pytest.raises(InputError, match=said):
        table_of(root)


def test_an_archive_is_named_as_the_cause_unless_it_lies_beside_what_it_held(tmp_path):
    archive = shutil.make_archive(tmp_path / "pets", "gztar", write_images(tmp_path / "photos", ["cat", "dog"]))
    with pytest.raises(InputError, match=r"is an archive or a shard.*Unpack"):
        table_of(archive)
    shutil.move(archive, tmp_path / "photos")
    assert len(table_of(tmp_path / "photos").labels) == 12


def studio(file, label):
    result = [{"type": "choices", "value": {"choices": [label]}}] if label else []
    skipped = {"was_cancelled": True, "result": [{"value": {"choices": ["wrong"]}}]}
    return {"data": {"image": f"/data/upload/1/0a1b2c3d-{file}"}, "annotations": [{"result": result}, skipped]}


NUMBERS = {"dog": 0, "cat": 1}
EXPORTS = {
    "coco.json": lambda labels: {
        "images": [{"id": file, "file_name": file} for file in labels],
        "categories": [{"id": 7 + number, "name": name} for name, number in NUMBERS.items()],
        "annotations": [{"image_id": file, "category_id": 7 + NUMBERS[each]} for file, each in labels.items() if each],
    },
    "studio.json": lambda labels: [studio(*each) for each in labels.items()],
    "datumaro.json": lambda labels: {
        "categories": {"label": {"labels": [{"name": name} for name in NUMBERS]}},
        "items": [
            {"id": file[:-4], "annotations": [{"label_id": NUMBERS[each]}] if each else []}
            for file, each in labels.items()
        ],
    },
    "fiftyone.json": lambda labels: {
        "classes": list(NUMBERS),
        "labels": {file[:-4]: NUMBERS.get(each) for file, each in labels.items()},
    },
    "via.json": lambda labels: {
        f"{file}123": {"filename": file, "file_attributes": {"kind": each}} for file, each in labels.items()
    },
    "createml.json": lambda labels: [
        {"image": file, "annotations": [{"label": each}] if each else []} for file, each in labels.items()
    ],
    "labelbox.ndjson": lambda labels: [
        {"data_row": {"external_id": file}, "projects": {"p": [{"radio_answer": {"name": each}}] if each else []}}
        for file, each in labels.items()
    ],
    "vertex.jsonl": lambda labels: [
        {"imageGcsUri": f"gs://bucket/x/{file}", "classificationAnnotation": {"displayName": each}}
        for file, each in labels.items()
    ],
    "output.manifest": lambda labels: [
        {"source-ref": f"s3://bucket/{file}", "job-metadata": {"class-name": each}} for file, each in labels.items()
    ],
}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_labeling_tools_export_is_read_as_a_manifest(name, tmp_path):
    labels = {f"{number}.png": ("cat", "dog", "")[number % 3] for number in range(6)}
    for number, file in enumerate(labels):
        save(scene(number, 16), tmp_path / "images" / file)
    content = EXPORTS[name](labels)
    (tmp_path / name).write_text(json.dumps(content) if name.endswith(".json") else "\n".join(map(json.dumps, content)))
    table = table_of(tmp_path / name)
    assert {table.name_of(row).rsplit("/")[-1]: each for row, each in enumerate(labels_of(table))} == labels


@pytest.mark.parametrize(
    "cell",
    [str, lambda path: path, lambda path: path.read_bytes(), lambda path: {"bytes": path.read_bytes(), "path": "x"}],
)
def test_a_data_frame_and_its_parquet_file_are_read_as_the_folders_are(cell, tmp_path):
    paths = sorted(write_images(tmp_path / "photos", ["0", "1", "no_label"], count=3).rglob("*.png"))
    frame = pd.DataFrame({"image": map(cell, paths), "label": [0] * 3 + [1] * 3 + [None] * 3}).astype({"label": float})
    tables = [read_table(DataSettings(source="python:labeled"), {"python:labeled": frame})]
    if cell(paths[0]) != paths[0]:
        frame.to_parquet(tmp_path / "a.parquet")
        tables.append(table_of(tmp_path / "a.parquet"))
    assert {table.fingerprint for table in tables} == {table_of(tmp_path / "photos").fingerprint}


class Renumbered:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        return self.dataset[row][0], 2 - self.dataset[row][1]


def test_class_names_from_python_are_the_true_ones_or_none(tmp_path):
    def labels(dataset):
        return labels_of(read_table(DataSettings(source="python:labeled"), {"python:labeled": dataset}))

    spring = write_images(tmp_path / "spring", ["cat", "dog", "fox"], count=1)
    both = ImageFolder(spring) + ImageFolder(write_images(tmp_path / "autumn", ["dog", "fox"], count=1))
    assert labels(both) == ["cat", "dog", "fox", "dog", "fox"]
    assert labels(Subset(both, [4, 0, 3])) == ["fox", "cat", "dog"]
    assert labels(ImageFolder(spring, target_transform=lambda number: 2 - number)) == ["2", "1", "0"]
    assert labels(Renumbered(ImageFolder(spring))) == ["2", "1", "0"]
