"""One data set in every layout gives one table."""

import json

import datasets
import numpy as np
import pytest
from PIL import Image

from lowland.data.table import SPLITS
from lowland.utils.messages import InputError
from tests.data.sources.test_manifest import workbook
from tests.helpers import make_experiment, table_of, tiny
from tests.inputs import domain_folders, write_images, write_manifest

NAMES = ["cat", "big dog", "émeu", "01", "1", "NAS", "Nona", "猫"]


def draw(seed):
    """Rows of a name, pixels, a label, a domain and a split."""
    random = np.random.default_rng(seed)
    classes = random.choice(NAMES, random.integers(2, 5), replace=False).tolist()
    cells = [(label, domain, split) for label in classes for domain in ("east", "west") for split in ("train", "test")]
    cells = [cell for cell in cells for _ in range(random.integers(1, 3))]
    return [
        (f"x{row}", random.integers(0, 256, (5, 6, 3), np.uint8), *cells[cell])
        for row, cell in enumerate(random.permutation(len(cells)))
    ]


def files(root, rows, pattern):
    for name, pixels, label, domain, split in rows:
        (path := root / pattern.format(name=name, label=label, domain=domain, split=split)).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).save(path, "PNG")
    return root


def folders(pattern, **settings):
    return lambda root, rows: table_of(files(root, rows, pattern), **settings)


def table(name, write):
    def layout(root, rows):
        records = [
            {"path": f"all/{file}.png", "label": label, "domain": domain, "split": split}
            for file, _, label, domain, split in rows
        ]
        write(files(root, rows, "all/{name}.png") / name, records)
        return table_of(root / name)

    return layout


def renamed(**columns):
    return lambda path, records: write_manifest(
        path, [{name: value(each) for name, value in columns.items()} for each in records]
    )


def one_hot(path, records):
    classes = sorted({each["label"] for each in records})
    rest = [
        {"image": each["path"], "set": each["split"]} | {name: int(name == each["label"]) for name in classes}
        for each in records
    ]
    write_manifest(path, rest)


def beside_the_images(name, line, header=None, pattern="{split}/{name}.png"):
    def layout(root, rows):
        files(root, rows, pattern)
        for split in ("train", "test"):
            lines = [line(f"{file}.png", label) for file, _, label, _, own in rows if own == split]
            (root / split / name).write_text("\n".join([header] * bool(header) + lines))
        return table_of(root)

    return layout


def lists(root, rows):
    files(root, rows, "a b/{name}.png")
    for split in ("train", "test"):
        (root / f"{split}.txt").write_text(
            "".join(f"a b/{file}.png {label}\n" for file, _, label, _, own in rows if own == split)
        )
    return table_of(root / "train.txt", test=str(root / "test.txt"))


def npz(images, labels, arrange=lambda pixels: pixels):
    def layout(root, rows):
        arrays = {}
        for split in ("train", "test"):
            arrays[images.format(split)] = arrange(np.stack([row[1] for row in rows if row[4] == split]))
            arrays[labels.format(split)] = np.array([[row[2]] for row in rows if row[4] == split])
        np.savez(root / "all.npz", **arrays)
        return table_of(root / "all.npz")

    return layout


def parquet(root, rows):
    columns = {"image": [Image.fromarray(row[1]) for row in rows], "label": [row[2] for row in rows]}
    datasets.Dataset.from_dict(columns | {"is_train": [row[4] == "train" for row in rows]}).to_parquet(
        root / "all.parquet"
    )
    return table_of(root / "all.parquet")


LAYOUTS = {
    "split/class": folders("{split}/{label}/{name}.png"),
    "split/split/class": folders("seg_{split}/seg_{split}/{label}/{name}.PNG"),
    "split/class/images": folders("{split}ing set/{label}/images/{name}"),
    "images/split/class": folders("{split}/images/{label}/{name}.001"),
    "class/split": folders("{label}/{split}/{name}.jpe"),
    "split/domain/class": folders("{split}/{domain}/{label}/{name}.png", layout="domain/class"),
    "domain/split/class": folders("{domain}/{split}/{label}/{name}.png", layout="domain/class"),
    "domain/class/split": folders("{domain}/{label}/{split}/{name}.png", layout="domain/class"),
    "csv": table("a.csv", write_manifest),
    "json": table("a.json", lambda path, records: path.write_text(json.dumps(records))),
    "xlsx": table(
        "a.xlsx",
        lambda path, records: path.write_bytes(workbook(list(records[0]), *(list(each.values()) for each in records))),
    ),
    "ids": table(
        "a.csv",
        renamed(
            id=lambda row: row["path"][4:-4], breed=lambda row: row["label"], is_test=lambda row: row["split"] == "test"
        ),
    ),
    "one-hot": table("a.csv", one_hot),
    "metadata.csv": beside_the_images("metadata.csv", "{},{}".format, "file_name,label"),
    "metadata.jsonl": beside_the_images(
        "metadata.jsonl",
        lambda file, label: json.dumps({"file_name": file, "label": label}),
    ),
    "annotations": beside_the_images("val_annotations.txt", "{}\t{}".format, pattern="{split}/images/{name}.png"),
    "lists": lists,
    "medmnist": npz("{}_images", "{}_labels"),
    "keras, channels first": npz("x_{}", "y_{}", lambda pixels: pixels.transpose(0, 3, 1, 2)),
    "parquet": parquet,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_every_layout_gives_the_same_catalog(layout, seed, tmp_path):
    rows = draw(seed)
    table = LAYOUTS[layout](tmp_path, rows)
    assert table.classes == sorted({row[2] for row in rows})
    domains = [*table.domain_names, None]
    found = [
        (
            table.images.open(row).tobytes(),
            table.classes[label],
            domains[table.domains[row]],
            SPLITS[table.splits[row]],
        )
        for row, label in enumerate(table.labels)
    ]
    has_domains = "domain" in layout or layout in ("csv", "json", "xlsx")
    assert sorted(found) == sorted(
        (pixels.tobytes(), label, domain if has_domains else None, split) for _, pixels, label, domain, split in rows
    )


def test_other_files_are_ignored_and_images_without_labels_are_left_out(tmp_path, capsys):
    write_images(tmp_path, ["train/cat", "train/dog", "test/images"])
    for name in ("meta", "train/cat/README", "train/cat/BMW notes.1", "test/sample_submission.csv"):
        (tmp_path / name).write_text("BM id,label\n000.png,cat\n")
    (tmp_path / "train/cat/000.png.bak").write_bytes((tmp_path / "train/cat/000.png").read_bytes())
    table = table_of(tmp_path)
    assert (len(table.labels), len(table.rows("train"))) == (12, 12)
    assert "test, whose images have no labels" in capsys.readouterr().err


def test_splits_never_become_classes(tmp_path):
    write_images(tmp_path, [f"{domain}/{split}/cat" for domain in "ab" for split in ("train", "test", "full")], count=1)
    with pytest.raises(InputError, match="splits such as train and test beside other things"):
        table_of(tmp_path, layout="domain/class")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.zeros(3)}, "Name them images and labels"),
        ({"x": np.zeros((2, 4, 4)), "y": np.arange(2)}, "float64.*data.pixel_range"),
        ({"x": np.zeros((2, 16), np.uint8), "y": np.arange(2)}, r"must be \[N, H, W\]"),
        ({"x": np.zeros((2, 4, 4), np.uint8), "y": np.ones((2, 3))}, "3 labels for each image"),
        ({"x": np.zeros((2, 4, 4), np.uint8), "y": np.arange(3)}, "labels of shape"),
        ({"x": np.array([{}, {}])}, "Save plain arrays"),
    ],
)
def test_arrays_that_are_unclear_say_why(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        table_of(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("folders", "twins"),
    [
        (["a/Cat", "b/CAT", "a/dog"], "'CAT' and 'Cat'"),
        (["a/big cat", "b/big_cat", "a/dog"], "'big cat' and 'big_cat'"),
        (["a/1", "b/1.0", "a/2"], "'1' and '1.0'"),
        (["Berlin/cat", "Berlin./cat", "Rome/dog"], r"'Berlin' and 'Berlin\.'"),
        (["a/cat", "b/\uff43\uff41\uff54", "a/dog"], "'cat' and"),
        (["a/cat", "b/cat\u200b", "a/dog"], "'cat' and"),
        (["a/big-cat", "b/big cat", "a/dog"], "'big cat' and 'big-cat'"),
        (["Berlin/cat", "berlin /cat", "Rome/dog"], "'Berlin' and 'berlin '"),
    ],
)
def test_two_spellings_of_a_name_are_refused(folders, twins, tmp_path):
    with pytest.raises(InputError, match=twins):
        table_of(write_images(tmp_path, folders, count=1), layout="domain/class")


def labeled(path, labels):
    images = sorted(write_images(path.parent, [path.stem], count=len(labels)).glob(f"{path.stem}/*"))
    return write_manifest(path, [{"path": image, "label": label} for image, label in zip(images, labels, strict=True)])


def test_only_a_second_tables_label_that_is_no_class_matches_by_its_value(tmp_path):
    train = labeled(tmp_path / "first.csv", ["01", "1", "2", "a", "A", "cat"])
    table = table_of(train, test=str(labeled(tmp_path / "second.csv", ["1", "01", "2.0", "Cat", "A"])))
    assert [table.classes[label] for label in table.labels[6:]] == ["1", "01", "2", "cat", "A"]
    with pytest.raises(InputError, match=r"lack: 1\.0"):
        table_of(train, test=str(labeled(tmp_path / "third.csv", ["1.0"])))


@pytest.mark.parametrize("label", ["rust|mold", "rust;scab", "rust, scab", "rust scab", "['rust', 'mold']"])
def test_a_label_that_may_be_several_is_quoted(label, tmp_path, capsys):
    table_of(labeled(tmp_path / "a.csv", ["rust", "scab", "tench, Tinca tinca", "leaf rust", label]))
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"'{label}' counts as a class" in warning


@pytest.mark.parametrize("keys", [[], ["data.folds=2"]])
def test_domaingen_keeps_a_sources_own_splits_unless_a_domain_is_held_out(keys, tmp_path):
    write_images(tmp_path, [f"{split}/{each}" for split in ("train", "val", "test") for each in domain_folders()])
    data = f"data.source={tmp_path}", "data.labels=null"
    experiment = make_experiment(*tiny("domaingen", "erm", *data, "data.test_domain=null", *keys))
    split, rows = experiment.split, experiment.table.rows
    assert np.array_equal(split.val, rows("val"))
    assert set(split.pool) <= set(rows("train"))
    assert set(split.test) == (set(rows("train")) - set(split.pool) if "data.folds=2" in keys else set(rows("test")))
    assert len(make_experiment(*tiny("domaingen", "erm", *data, "data.test_domain=art")).split.rows) == 108
