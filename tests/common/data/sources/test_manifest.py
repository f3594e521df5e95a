import json
from pathlib import Path

import pytest

from lowland.common.data.sources.columns import Columns
from lowland.common.data.sources.manifest import from_manifest
from lowland.common.utils.errors import InputError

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
    source_split = from_manifest(folder / name, Columns(**columns))[part]
    labels, domains = (
        [[*column.names, ""][index] for index in column.indices]
        for column in (source_split.labels, source_split.domains)
    )
    return list(
        zip([str(Path(path).relative_to(folder)) for path in source_split.images.paths], labels, domains, strict=True)
    )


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
        ("a.png,cat\nb.png,dog\n", "no header row"),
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
