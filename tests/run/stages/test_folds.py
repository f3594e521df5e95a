"""A figure is about what it says it is about."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lowland
from lowland.commands.report.tables import Cell
from lowland.heads.calibration import HeldOut
from tests.helpers import rows_of, tiny
from tests.inputs import domain_folders, save, write_images, write_manifest

PIXELS = "model.name=tests.run.stages.test_folds:pixels", "model.pretrained=false", "data.image_size=8"


def pixels(num_classes, in_chans):
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(in_chans * 64, num_classes))


def sites(root, names, carries_over):
    """Each class has a look, which is either the same at every site or each site's own."""
    for site in names:
        for label in (0, 1):
            look = np.random.default_rng([label, 0 if carries_over else site]).integers(60, 196, (8, 8, 3))
            for number, noise in enumerate(np.random.default_rng([site, label, 9]).integers(-60, 60, (12, 8, 8, 3))):
                save(Image.fromarray((look + noise).astype(np.uint8)), root / f"{site}/{label}/{number}.png")
    return root


@pytest.mark.parametrize("carries_over", [False, True])
@pytest.mark.parametrize("keys", [[], ["data.val=0.2", "data.test=0.2"]])
def test_accuracy_and_abstention_for_new_domains_come_from_holding_domains_out(carries_over, keys, cli, tmp_path):
    source, new = sites(tmp_path / "sites", range(1, 6), carries_over), sites(tmp_path / "new", [7, 8], carries_over)
    result = lowland.train("domaingen/dinov2", f"data.source={source}", *PIXELS, *keys, out=tmp_path / "run")
    assert "cross-validated accuracy on new domains" in str(result)
    assert (result.cross_validation["accuracy"] > 0.8) == carries_over
    kept = [
        row for row in rows_of(cli("predict", result.path, new, "--accuracy", 0.9, "--trust-code").out) if row["label"]
    ]
    assert len(kept) > 40 if carries_over else not kept


def test_a_run_that_held_no_domain_out_says_so_and_promises_no_accuracy(cli, refusal, tmp_path):
    data = f"data.source={write_images(tmp_path / 'sites', domain_folders(), count=10)}", "data.labels=null"
    printed = cli("train", *tiny("domaingen", "erm", *data, "data.test_domain=null"), "--out", tmp_path / "all").out
    for text in (printed, cli("evaluate", tmp_path / "all", "--trust-code").out, cli("report", tmp_path / "all").out):
        assert "on the training domains" in text
    assert "held none out" in refusal(
        "predict", tmp_path / "all", tmp_path / "sites", "--accuracy", 0.9, "--trust-code"
    )
    one = lowland.train(*tiny("domaingen", "erm", *data, "data.test_domain=art"), out=tmp_path / "one").path
    assert (
        json.loads((one / "held_out.json").read_text())["rows"] == json.loads((one / "split.json").read_text())["test"]
    )


def test_folds_are_no_test_set_and_no_seeds(cli, tmp_path):
    for number, noise in enumerate(np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)):
        save(Image.fromarray(noise), tmp_path / f"photos/{number % 2}/{number}.png")
    keys = f"data.source={tmp_path / 'photos'}", *PIXELS, "--seeds", 3
    for folds, out in ((["--folds", 2], "folds"), ([], "own")):
        printed = cli("sweep", "ssl/dinov2", *keys, *folds, "--out", tmp_path / out)
        error = "standard error over images" if folds else "95% interval"
        assert f"cross-validated accuracy in %, with its {error}" in printed.out
        assert printed.out.split()[-1] == "3"
        assert "test accuracy" not in printed.out + printed.err
        (cell,) = json.loads(cli("report", tmp_path / out, "--format", "json").out)
        assert cell["stderr"] >= (cell["mean"] * (1 - cell["mean"]) / 40) ** 0.5


def test_more_seeds_do_not_shrink_the_error_of_a_difference_between_folds():
    assert Cell(dict(enumerate([0.1, 0.3] * 8)), True, folds=2).stderr == pytest.approx(0.1)


def test_a_run_with_test_images_alone_is_calibrated_on_them(tmp_path):
    for number, noise in enumerate(np.random.default_rng(0).integers(0, 256, (200, 8, 8, 3), np.uint8)):
        save(Image.fromarray(noise), tmp_path / f"photos/{number % 2}/{number}.png")
    keys = f"data.source={tmp_path / 'photos'}", *PIXELS, "method=erm", "steps=2", "model.freeze_share=0"
    model = lowland.load(lowland.train("ssl/images", *keys, out=tmp_path / "run").path, trust_code=True)
    fresh = np.random.default_rng(1).integers(0, 256, (50, 8, 8, 3), np.uint8)
    assert np.mean([each.confidence for each in model.predict(fresh)]) < 0.62


def test_an_ssl_run_on_several_domains_says_that_it_held_none_out(cli, tmp_path):
    keys = f"data.source={sites(tmp_path / 'sites', [1, 2], False)}", "data.layout=domain/class", *PIXELS
    assert "accuracy on the training domains" in str(lowland.train("ssl/dinov2", *keys, out=tmp_path / "run"))
    assert "on the training domains" in cli("evaluate", tmp_path / "run", "--trust-code").out


def test_a_threshold_holds_in_each_domain():
    """The first domain meets the target with all its images, but not with its surest, which the second needs."""
    confidence = np.concatenate([np.linspace(0.9, 0.95, 95), [0.99] * 5, [0.96] * 30, [0.98] * 20])
    wrong, domains = np.array([0] * 98 + [1] * 32 + [0] * 20), np.array([0] * 100 + [1] * 50)
    rows = np.arange(150)
    assert HeldOut(1.0, "test", domains, rows, wrong, 0 * rows, confidence).thresholds(0.9, 1) == np.inf


def test_the_picks_of_suggest_are_not_passed_off_as_a_fair_sample(cli, refusal, tmp_path):
    heap, random = sites(tmp_path / "heap", [1], True) / "1", sites(tmp_path / "random", [2], True) / "2"
    picks = rows_of(cli("suggest", "ssl/dinov2", f"data.source={heap}", *PIXELS, "--count", 16).out)
    labels = write_manifest(tmp_path / "labels.csv", [row | {"label": Path(row["path"]).parent.name} for row in picks])
    keys, promise = ("ssl/dinov2", f"data.source={labels}", *PIXELS), (heap, "--accuracy", 0.9, "--trust-code")
    for name, more in (("folds", []), ("cut", ["data.test=0.25"])):
        printed = str(lowland.train(*keys, *more, out=tmp_path / name))
        assert "images that a model picked" in printed.partition("%, cross")[0]
        assert "picked by a model" in refusal("predict", tmp_path / name, *promise)
    lowland.train(*keys, f"data.test={random}", out=tmp_path / "fair")
    assert "of 24 held-out images" in cli("predict", tmp_path / "fair", *promise).err


def test_a_domain_named_mean_has_a_cell_beside_the_mean(cli, tmp_path):
    data = f"data.source={write_images(tmp_path / 'stacks', domain_folders(['max', 'mean', 'sum']))}", "data.labels=4"
    cli("sweep", *tiny("domaingen", "erm", *data, "data.test_domain=null"), "--out", tmp_path / "runs")
    cells = json.loads(cli("report", tmp_path / "runs", "--format", "json").out)
    assert [cell["domain"] for cell in cells] == ["max", "mean (domain)", "sum", "mean"]
