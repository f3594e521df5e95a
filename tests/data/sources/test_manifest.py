import io
import json
from pathlib import Path

import openpyxl
import pytest

from lowland.data.sources.columns import Columns, ReaderOptions
from lowland.data.sources.manifest import from_manifest
from lowland.utils.messages import InputError

CLEAN = "path,label,domain\nimg/a 1.png,01,75\nimg/é.png,NA,None\nimg/c.png,None,75\nimg/d.png,,75\nimg/e.png,1,75\n"
EXPECTED = [
    ("img/a 1.png", "01", "75"),
    ("img/é.png", "NA", "None"),
    ("img/c.png", "None", "75"),
    ("img/d.png", "", "75"),
    ("img/e.png", "1", "75"),
]
LINES = [
    json.dumps({"Path": path, "label": {"": None, "1": 1}.get(label, label), "domain": domain})
    for path, label, domain in EXPECTED
]


def read(folder, content, name="list.csv", part="train", **columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    source_split = from_manifest(folder / name, ReaderOptions(Columns(**columns)))[part]
    labels, domains = (
        [[*column.names, ""][index] for index in column.indices]
        for column in (source_split.labels, source_split.domains)
    )
    return list(
        zip([str(Path(path).relative_to(folder)) for path in source_split.images.paths], labels, domains, strict=True)
    )


def workbook(*rows, sheets=1):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for sheet in [book.create_sheet() for _ in range(sheets)]:
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


FORMS = {
    "clean.csv": CLEAN,
    "excel.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "windows-paths.csv": CLEAN.replace("img/", ".\\img\\"),
    "title.csv": "Our photos, 2026; final,,\n,,\n" + CLEAN,
    "title-like-a-header.csv": "Image,,\n" + CLEAN,
    "blank-rows.csv": CLEAN.replace("\n", "\n\n,,\n"),
    "headers.csv": CLEAN.replace("path,label,domain", " File Name , CLASS,Domain"),
    "spaces.csv": CLEAN.replace(",", " , "),
    "quotes.csv": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "empty-columns.csv": "\n".join(f",{line},," for line in CLEAN.splitlines()),
    "repeated-row.csv": CLEAN + "img/c.png,None,75\n",
    "from-pandas.jsonl": "\n".join(LINES).replace("null", "NaN"),
    "unicode-text.txt": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian.csv": "\ufeff".encode("utf-16-be") + CLEAN.encode("utf-16-be"),
    "pandas-index.csv": CLEAN.replace("path,", ","),
    "pandas-numbers.csv": "\n".join(f"{row - 1 if row else ''},{line}" for row, line in enumerate(CLEAN.splitlines())),
    "title-like-a-list.csv": "Export of photo.jpg\n" + CLEAN,
    "id-beside-paths.csv": "\n".join(
        f"{row or 'id'},{line}" for row, line in enumerate(CLEAN.replace("path", "shot").splitlines())
    ),
    "rarer-headers.csv": CLEAN.replace("path,label", "Image Name,Diagnosis"),
    **{f"{word}.csv": CLEAN.replace(",,", f",{word},") for word in ("NaN", "nan", "<NA>", "-1", "-1.0")},
    "excel-error.csv": CLEAN.replace(",,", ",#N/A,"),
    "list.json": f"[{', '.join(LINES)}]",
    "choices.json": json.dumps(
        [{"image": path, "choice": [label] if label else [], "domain": domain} for path, label, domain in EXPECTED]
    ),
    "book.xlsx": workbook(
        ["Our photos"],
        [],
        ["Path", "Label", "Domain"],
        *([int(c) if c in ("1", "75") else c or None for c in row] for row in EXPECTED),
    ),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(LINES),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_manifest_reads_the_same(name, tmp_path):
    assert read(tmp_path, FORMS[name], name) == EXPECTED


def test_a_no_break_space_is_a_space(tmp_path):
    assert {label for _, label, _ in read(tmp_path, "path,label\na.png,big cat\nb.png,big\xa0cat\n")} == {"big cat"}


def test_columns_can_be_named_and_a_split_column_gives_the_parts(tmp_path):
    content = "photo,Kind of pet,split\na.png,cat,train\nb.png,dog,Test\n"
    assert read(tmp_path, content, part="test", image="photo", label="Kind of pet") == [("b.png", "dog", "")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,cat\nb,dog\n", "no header row"),
        ("a.png,cat,berlin\n", "line 1 has more than a path and a label"),
        ("a.png 0 train\n", "line 1 has more than a path and a label"),
        ("a.png,cat,1\n", "line 1 has more than a path and a label"),
        ("path,label,is_train\na.png,cat,WAHR\n", "'is_train' holds 'WAHR'"),
        ("a.png 0 1 0\n", "line 1 has more than a path and a label"),
        ("a.png\t3\t7\n", "line 1 has more than a path and a label"),
        ("path,label\na.png,-1\nb.png,0\nc.png,1\n", "-1 could be a third class"),
        ("path,cat,dog\na.png,1,0\nb.png,1,1\n", "line 3 has a 1 under each of cat, dog"),
        ("path,label,set\na.png,cat,train\nb.png,cat,query\n", "line 3: set is 'query'"),
        ("path,label,set,is_train\na.png,cat,train,0\n", "Name one column in data.columns.split"),
        ("path,label\n", "lists no images"),
        ("path,class,category\na.png,cat,pet\n", "any of class, category could be the label"),
        ("path,label,label\na.png,cat,pet\n", "any of label, label could be the label"),
        ("path,label\na.png,cat,black\n", "line 2 has more cells than the header"),
        ('path,label\na.png,"cat\nb.png,dog\n', "Check the quotes"),
        ("path,label\n,cat\n", "line 2 has no path"),
        ("path,label\na.png,cat\n./a.png,dog\n", "line 3 lists ./a.png again"),
        ("path,label,split\na.png,cat,fold1\n", "line 2: split is 'fold1'"),
        (CLEAN.encode("cp1252"), "not text in UTF-8"),
    ],
)
def test_a_manifest_that_is_unclear_says_why(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("two.xlsx", workbook(["path", "label"], ["a.png", "cat"], sheets=2), "Several sheets"),
        ("cut.xlsx", workbook(["path"])[:200], "as a workbook"),
        ("coco.json", '{"images": [{"id": 1}, {"id": 2}]}', "inside 'images'"),
        ("columns.json", '{"path": {"0": "a.png"}}', "inside 'path'"),
        ("by-class.json", '{"cat": ["a.png", "b.png"]}', "inside 'cat'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_so_does_a_workbook_or_a_json_file(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("spaces.txt", "my dir/a 1.jpg big cat\r\n\r\nb.PNG 7\r\nc.png\r\n"),
        ("commas.csv", '"my dir/a 1.jpg",big cat\nb.PNG, 7\nc.png,\n'),
        ("tabs.txt", "my dir/a 1.jpg\tbig cat\t0\t2\t20\t23\nb.PNG\t7\nc.png\n"),
        ("by-path.json", '{"my dir/a 1.jpg": "big cat", "b.PNG": 7, "c.png": null}'),
        ("one-hot.csv", "image,big cat,7,UNK,is_train\nmy dir/a 1.jpg,1.0,0,0,1\nb.PNG,0.0,True,0,1\nc.png,,,,1\n"),
    ],
)
def test_tables_with_no_label_header(name, content, tmp_path):
    assert read(tmp_path, content, name) == [("my dir/a 1.jpg", "big cat", ""), ("b.PNG", "7", ""), ("c.png", "", "")]


@pytest.mark.parametrize("labels", [["-1", "1"], ["-2", "-1", "0"]])
def test_minus_one_is_a_class_among_signed_numbers(labels, tmp_path):
    content = "path,label\n" + "\n".join(f"{label}.png,{label}" for label in labels)
    assert [label for _, label, _ in read(tmp_path, content)] == labels


@pytest.mark.parametrize(
    ("header", "first", "second", "role"),
    [
        ("set", "train", "test", "test"),
        ("Usage", "Training", "PrivateTest", "test"),
        ("whatever", "TRAIN", "dev", "val"),
        ("subset", "", "valid", "val"),
        ("is_train", "1", "0", "test"),
        ("is_training_img", "1.0", "0.0", "test"),
        ("is-train", "T", "F", "test"),
        ("is_holdout", "NaN", "1", "test"),
        ("type", "train", "eval", "val"),
        ("split,orig_split", "train,test", "test,train", "test"),
        ("train", "yes", "no", "test"),
        ("isTest", "FALSE", "TRUE", "test"),
        ("is_valid", "False", "True", "val"),
        ("is_train,is_val,is_test", "1,0,0", "0,1,0", "val"),
    ],
)
def test_a_split_column_under_any_usual_name_and_value(header, first, second, role, tmp_path):
    content = f"path,label,{header}\na.png,cat,{first}\nb.png,dog,{second}\n"
    assert [read(tmp_path, content, part=part) for part in ("train", role)] == [
        [("a.png", "cat", "")],
        [("b.png", "dog", "")],
    ]


@pytest.mark.parametrize("cells", ["partition 0 1", "fold train test_seen", "phase train test tset", "use val test x"])
def test_a_column_that_may_be_the_split_is_refused_until_there_is_said_to_be_none(cells, tmp_path):
    header, *values = cells.split()
    content = f"path,label,{header}\n" + "".join(f"{row}.png,cat,{value}\n" for row, value in enumerate(values))
    with pytest.raises(InputError, match=f"'{header}' holds .*data.columns.split=false"):
        read(tmp_path, content)
    assert len(read(tmp_path, content, split=False)) == len(values)


def test_other_columns_are_no_splits(tmp_path):
    assert len(read(tmp_path, "path,label,mode,stage,training\na.png,cat,train,1,\nb.png,dog,bus,2,\n")) == 2
    content = "path,label,old,new\na.png,cat,train,test\nb.png,dog,test,train\n"
    assert read(tmp_path, content, split="new") == [("b.png", "dog", "")]


@pytest.mark.parametrize(
    "written",
    ["a 1", "A 1.PNG", "/home/me/train/a 1.png", r"C:\data\train\a 1.png", "/data/upload/1/0a1b2c3d-a%201.png"],
)
def test_ids_and_other_machines_paths_find_their_file(written, tmp_path):
    for file in ("train/a 1.png", "test/a 1.png"):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).touch()
    assert read(tmp_path, f"id,label\n{written},cat\n", "train_labels.csv") == [("train/a 1.png", "cat", "")]
    if "train" not in written:
        with pytest.raises(InputError, match="could be any of"):
            read(tmp_path, f"id,label\n{written},cat\n", "labels.csv")


def test_a_missing_file_never_takes_another_ones_place(tmp_path):
    (tmp_path / "dog").mkdir(), (tmp_path / "dog/1.png").touch()
    assert read(tmp_path, "path,label\ncat/1.png,cat\ndog/1.png,dog\n")[0][0] == "cat/1.png"
    assert read(tmp_path, "path,label\nimages/1.png,cat\n")[0][0] == "images/1.png"
    with pytest.raises(InputError, match=r"both /a/dog/1\.png and /b/dog/1\.png"):
        read(tmp_path, "path,label\n/a/dog/1.png,cat\n/b/dog/1.png,dog\n")
