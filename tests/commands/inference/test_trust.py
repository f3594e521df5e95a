"""Confidences, abstention and the page, on digits of which a few have wrong labels."""

import json

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from torch import nn

import lowland
from lowland.run.stages.finish import Calibration
from tests.helpers import make_experiment, rows_of
from tests.inputs import write_manifest

NAMES = ["<script>document.title='x'</script>", "a&amp;b", '"><img src=x>', "{{ 7 * 7 }}", "émeu", "=1+1"]
DIGITS = [0, 1, 3, 4, 8, 9]


def pixels_net(num_classes, in_chans):
    return nn.Sequential(nn.Flatten(), nn.Linear(in_chans * 144, num_classes))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """200 labeled images, 300 unlabeled and 600 for testing. The last of these is a 1 that is labeled as a 0."""
    folder, table = tmp_path_factory.mktemp("digits"), make_experiment("ssl/digits").table
    picked, rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(table.labels, DIGITS)))[:1100], []
    for place, row in enumerate(picked):
        table.images.open(row).save(path := folder / f"<b>{place}&.png")
        label = "" if 200 <= place < 500 else NAMES[DIGITS.index(table.labels[row])]
        rows.append({"path": path, "label": label, "split": "train" if place < 500 else "test"})
    wrong = next(row for row in reversed(rows) if row["label"] == NAMES[1])
    wrong["label"] = NAMES[0]
    return write_manifest(folder / "all.csv", rows), rows[500:], wrong


def train(data, out, *keys):
    model = f"model.name={__name__}:pixels_net", "model.pretrained=false", "data.image_size=12", "workers=0"
    return lowland.train(
        "ssl/dinov2", f"data.source={data[0]}", *model, "model.fit_head=propagate", *keys, out=out
    ).path


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("run"))


def predictions(cli, run, data, *options):
    rows = rows_of(cli("predict", run, *(row["path"] for row in data[1]), "--trust-code", *options).out)
    labels, truth = np.array([row["label"].removeprefix("'") for row in rows]), [row["label"] for row in data[1]]
    return labels, np.array([float(row["confidence"]) for row in rows]), labels == truth


def test_calibration_changes_the_confidences_to_match_the_accuracy_and_no_label(
    run, data, cli, refusal, tmp_path, monkeypatch
):
    labels, confidence, right = predictions(cli, run, data)
    with monkeypatch.context() as patch:
        patch.setattr("lowland.run.pipeline.calibrate", lambda *_: Calibration(None, None))
        raw_labels, raw, _ = predictions(cli, train(data, tmp_path), data)
    assert (labels == raw_labels).all()
    assert abs(confidence.mean() - right.mean()) < 0.03
    assert abs(raw - confidence).max() > 0.05
    assert "Train with labeled images in data.val" in refusal(
        "predict", tmp_path, data[0].parent, "--trust-code", "--accuracy", 0.9
    )


def test_predict_leaves_out_the_least_confident_labels(run, data, cli):
    _, _, all_right = predictions(cli, run, data)
    labels, confidence, right = predictions(cli, run, data, "--accuracy", 0.95)
    kept = labels != ""
    assert right[kept].mean() > 0.94 > all_right.mean()
    assert kept.mean() > 0.5
    assert confidence[kept].min() >= 0.9 > np.median(confidence[~kept])
    assert (predictions(cli, run, data, "--accuracy", 0.9999)[0] == "").all()


def test_the_page_in_a_browser(run, data, browser, cli, refusal, tmp_path):
    def each(selector, expression="e.innerText"):
        return browser.execute_script(f"return [...document.querySelectorAll('{selector}')].map(e => {expression})")

    cli("evaluate", run, "--trust-code", "--html", tmp_path / "new/page.html")
    browser.get((tmp_path / "new/page.html").as_uri())
    assert (browser.title, each("script"), browser.get_log("browser")) == (f"Evaluation of {run}", [], [])
    (labels, _, right), truth = predictions(cli, run, data), [row["label"] for row in data[1]]
    cells = "[...e.cells].map(cell => cell.innerText)"
    precision, recall, f1, sizes = precision_recall_fscore_support(truth, labels)
    assert each("#classes tbody tr", cells) == [
        [name, str(size), *(f"{score:.1%}" for score in scores)]
        for name, size, *scores in zip(sorted(NAMES), sizes, precision, recall, f1, strict=True)
    ]
    matrix = [[int(cell or 0) for cell in row[1:]] for row in each("#confusion tbody tr", cells)]
    assert matrix == confusion_matrix(truth, labels).tolist()
    assert sum(int(text.split()[0]) for text in each("circle title", "e.textContent")) == 600
    assert set(each("img", "e.naturalWidth")) == {28, 160}  # the images, and their heat maps
    mistaken = {str(row["path"]) for row, is_right in zip(data[1], right, strict=True) if not is_right}
    assert len(set(each("#mistakes small")) & mistaken) == min(60, len(mistaken))
    assert str(data[2]["path"]) in each("#doubted small")
    assert len(each("#doubted small")) < len(mistaken) / 2
    assert "exists already" in refusal("evaluate", run, "--trust-code", "--html", tmp_path / "new/page.html")


def test_the_held_out_predictions_are_of_the_labeled_images(run):
    held_out, split = (json.loads((run / name).read_text()) for name in ("held_out.json", "split.json"))
    assert (held_out["format"], sorted(held_out["rows"])) == (4, split["labeled"])
