"""What `--accuracy`, `--recall` and the stated accuracy promise, on pictures whose pixels are their features."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import lowland
from lowland.commands.inference.summary import Summary
from lowland.heads.calibration import HeldOut, confidence_of
from tests.helpers import rows_of
from tests.inputs import save

WIDTH = 192


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def paint(random, tmp_path):
    def paint(place, look, count):
        pixels = (128 + 12 * (look + random.normal(size=(count, WIDTH)))).clip(0, 255).astype(np.uint8)
        return [
            save(Image.fromarray(each.reshape(8, 8, 3)), tmp_path / f"{place}{'x' * number}.png")
            for number, each in enumerate(pixels)
        ]

    return paint


def train(folder, *keys):
    keys += (f"data.unlabeled={folder / 'rest'}",) * (folder / "rest").exists()
    model = nn.Sequential(nn.Flatten(), nn.Linear(WIDTH, 2))
    return lowland.train(
        "ssl/dinov2", "data.image_size=8", *keys, labeled=folder / "labeled", model=model, out=folder / "run"
    )


def kept_labels(result, images, accuracy):
    return [label for label, _ in lowland.load(result.path).predict(images, accuracy=accuracy) if label]


def test_easy_classes_do_not_vouch_for_hard_ones(paint, random, tmp_path, cli):
    looks = random.normal(size=(10, WIDTH))
    looks[9] = looks[8] + 0.12 * random.normal(size=WIDTH)
    for number, look in enumerate(looks):
        paint(f"labeled/c{number}/a", look, 20)
    easy, hard = paint("easy/a", looks[0], 50), paint("hard/a", looks[8], 100) + paint("hard/b", looks[9], 100)
    result = train(tmp_path)
    assert (result.accuracy > 0.88, len(kept_labels(result, easy, 0.95)) > 35) == (True, True)
    guesses = [label for label, _ in lowland.load(result.path).predict(hard)]
    right = np.mean(np.array(guesses) == ["c8"] * 100 + ["c9"] * 100)
    assert (right < 0.8, len(kept_labels(result, hard, 0.95)) < 40) == (True, True)
    low, high = map(int, re.search(r"(\d+)% to (\d+)%", cli("predict", result.path, tmp_path / "hard").err).groups())
    assert low <= 100 * right <= high < 90


@pytest.mark.parametrize("is_in_the_pool", [False, True])
def test_a_kind_that_no_label_shows_gets_no_label_under_a_promise(is_in_the_pool, paint, random, tmp_path, cli):
    cat, dog, own = 1.5 * random.normal(size=(3, WIDTH))
    for name, look in (("cat", cat), ("dog", dog)):
        paint(f"labeled/{name}/a", look, 20)
        paint(f"rest/{name}", look, 40)
    kind = 0.3 * dog + own
    paint("rest/kind", kind, 40 * is_in_the_pool)
    cats, strangers = paint("new/cat", cat, 60), paint("new/kind", kind, 4)
    result = train(tmp_path)
    assert ("other" in lowland.load(result.path).classes) == is_in_the_pool
    kept = kept_labels(result, cats + strangers, 0.9)
    assert (set(kept), 30 < len(kept) <= 60) == ({"cat"}, True)


def test_a_class_in_which_many_of_a_new_kind_hide_keeps_no_label(paint, random, tmp_path, cli):
    cat, dog, own = random.normal(size=(3, WIDTH))
    for name, look in (("cat", cat), ("dog", dog)):
        paint(f"labeled/{name}/a", look, 20)
    paint("new/cat", cat, 200), paint("new/dog", dog, 10), paint("new/kind", 0.85 * dog + 0.53 * own, 20)
    printed = cli("predict", train(tmp_path).path, tmp_path / "new", "--accuracy", 0.9)
    assert {row["label"] for row in rows_of(printed.out)} == {"", "cat"}
    assert "Keeping no label of dog" in printed.err


@pytest.mark.parametrize("days", [1, 4])
def test_labels_that_are_no_sample_of_the_pool_are_not_scored_as_one(days, paint, random, tmp_path):
    for name in ("cat", "dog", "fox"):
        looks = 0.5 * random.normal(size=WIDTH) + 0.9 * random.normal(size=(days, WIDTH))
        paint(f"labeled/{name}/a", looks[0], 15)
        for day, look in enumerate(looks):
            paint(f"rest/{name}{'y' * day}-", look, 25)
    assert train(tmp_path).cross_validation["tested_on"] == ("images like the labeled ones" if days > 1 else "")


def test_a_recall_is_reached_at_a_stated_cost(paint, random, tmp_path, cli, refusal):
    sound = random.normal(size=WIDTH)
    defect = sound + 0.15 * random.normal(size=WIDTH)
    paint("labeled/sound/a", sound, 60), paint("labeled/a=b/a", defect, 60)
    paint("new/sound", sound, 200), paint("new/defect", defect, 200)
    run = train(tmp_path).path

    def flagged(*options):
        printed = cli("predict", run, tmp_path / "new", *options)
        return np.array([row["label"] == "a=b" for row in rows_of(printed.out)]).reshape(2, -1).mean(1), printed.err

    (usual, _), (asked, said) = flagged(), flagged("--recall", "a=b=0.95")
    assert usual[0] < 0.9 < 0.93 < asked[0]
    alarms, others = map(int, re.search(r"false alarms on (\d+) of the other (\d+)", said).groups())
    assert (others, alarms / others) == (60, pytest.approx(asked[1], abs=0.15))
    assert "takes 230 held-out images" in refusal("predict", run, tmp_path / "new", "--recall", "a=b=0.99")
    with pytest.raises(SystemExit):
        cli("predict", run, tmp_path / "new", "--recall", "a=b=0.9", "--recall", "sound=0.9")
    assert "has no class 'sond'" in refusal("predict", run, tmp_path / "new", "--recall", "sond=0.9")


def test_every_command_states_the_runs_own_interval_and_recalls(paint, random, tmp_path, cli):
    sound = random.normal(size=WIDTH)
    paint("labeled/sound/a", sound, 15), paint("labeled/torn/a", sound + 0.03 * random.normal(size=WIDTH), 15)
    result = train(tmp_path)
    (low, high), recalls = result.cross_validation["interval"], result.cross_validation["class_accuracy"]
    assert all(f"{name} {recalls[name]:.0%}" in str(result).splitlines()[1] for name in ("sound", "torn"))
    cli("export", result.path, "--out", tmp_path / "model.onnx")
    evaluated, page = (
        cli("evaluate", result.path, "--html", tmp_path / "page.html").out,
        (tmp_path / "page.html").read_text(),
    )
    for text in (str(result), " ".join(evaluated.split()), page, (tmp_path / "model.md").read_text()):
        assert f"{low:.1%} to {high:.1%}" in text
    assert f"({100 * low:.1f} to {100 * high:.1f})" in cli("report", result.path).out
    assert (result.accuracy < 0.8, "likely wrong" in page, page.count("average precision")) == (True, False, 2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ({"a": "crane", "b": "Crane", "c": "tractor"}, "reads it as it reads 'b'"),
        ({"star": "star", "not_star": "not_star"}, "overlooks the word 'not'"),
        ({"a": "cat", "b": "B7"}, "into a code"),
        ({"a": "OK", "b": "NG"}, "into a code"),
        ({"a": "Riss", "b": "kein Riss"}, "overlooks the word 'kein'"),
        ({"a": "cat", "b": "звезда"}, "reads only English"),
    ],
)
def test_names_that_no_label_checks_must_be_readable(words, cause, clip, paint, refusal, tmp_path):
    paint("heap/a", 0, 6)
    keys = *clip, f"data.source={tmp_path / 'heap'}", f"data.classes={json.dumps(words)}"
    assert cause in refusal("train", "ssl/photos", *keys, "--out", tmp_path / "run")


def test_a_file_of_too_many_names_is_refused(refusal, tmp_path):
    (tmp_path / "names.txt").write_text("".join(f"k{number}\n" for number in range(60_000)))
    assert "50,000 classes at most" in refusal(
        "train", "ssl/photos", "data.source=.", f"data.classes={tmp_path}/names.txt"
    )


def test_a_class_that_is_rare_in_a_batch_needs_a_higher_confidence():
    """The confidences are exact for even shares, so of a class with 2%, most of those above 0.9 are wrong."""
    random = np.random.default_rng(0)

    def drawn(counts):
        labels = np.repeat([0, 1], counts)
        return labels, torch.tensor(3 * random.normal(3 * labels - 1.5))[:, None] * torch.tensor([0, 1])

    (labels, logits), (truth, new) = drawn([300, 300]), drawn([5000, 100])
    held_out = HeldOut(1, "", None, labels, labels, logits.argmax(1).numpy(), confidence_of(logits, 1))
    summary, thresholds = Summary(["sound", "torn"], held_out, None), held_out.thresholds(0.95, 2)
    summary.add(new, new)
    is_torn = np.array(summary.predicted) == 1
    before, kept = np.array(summary.confidence) >= thresholds[1], summary.vouched_for(thresholds, 0.95)
    assert truth[before & is_torn].mean() < 0.7 < 0.85 < truth[kept & is_torn].mean()
