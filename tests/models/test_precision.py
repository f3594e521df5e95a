"""Embedding, evaluation and prediction run at the run's precision, and share one store of features."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import lowland
from lowland.models.embedding import FeatureStore
from lowland.run import experiment
from lowland.utils import hardware
from tests.helpers import record_calls, rows_of
from tests.inputs import save, scene, write_images


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write_images(tmp_path / "photos", ["cat", "dog"], count=10)


@pytest.fixture
def dtypes(monkeypatch):
    """Fills with the type of each convolution's output for more images than a dry run has."""
    found, forward = set(), nn.Conv2d.forward

    def recorded(layer, images):
        output = forward(layer, images)
        if len(images) > 2:
            found.add(output.dtype)
        return output

    monkeypatch.setattr(nn.Conv2d, "forward", recorded)
    return found


@pytest.mark.parametrize("keys", [["ssl/dinov2"], ["ssl/images", "method=erm", "steps=1", "compile=false"]])
def test_each_follows_the_precision(keys, photos, dtypes, backbone, cli, tmp_path, monkeypatch):
    new, run = write_images(tmp_path / "new", ["cat", "dog"], seed=1), tmp_path / "run"
    monkeypatch.setattr(hardware, "best_precision", lambda _: "bf16")
    monkeypatch.setattr(hardware, "has_amx", lambda: True)
    for use in (
        lambda: lowland.train(*keys, f"data.source={photos}", *backbone, "precision=auto", "data.test=0.3", out=run),
        lambda: cli("predict", run, new / "cat"),
        lambda: lowland.evaluate(run, new),
        lambda: lowland.load(run).predict(map(scene, range(3))),
    ):
        dtypes.clear(), use()
        assert dtypes == {torch.bfloat16}
    half = rows_of(cli("predict", run, new).out)

    monkeypatch.setattr(hardware, "best_precision", lambda _: "fp32")
    dtypes.clear()
    full = rows_of(cli("predict", run, new).out)
    assert dtypes == {torch.float32}  # so no feature of the other precision came from the store
    assert [row["label"] for row in half] == [row["label"] for row in full]
    np.testing.assert_allclose(*([float(row["confidence"]) for row in rows] for rows in (half, full)), atol=0.05)


def test_predict_embeds_only_what_is_new(photos, backbone, cli, tmp_path, monkeypatch):
    run = lowland.train("ssl/dinov2", f"data.source={photos}", *backbone, out=tmp_path / "run").path
    save(scene(0), photos / "new.png"), save(scene(0), photos / "same.png")
    added = record_calls(monkeypatch, FeatureStore, "add")
    rows = rows_of(cli("predict", run, photos).out)
    assert (len(rows), sum(len(features) for _, features in added)) == (22, 1)
    assert rows_of(cli("predict", run, photos).out) == rows
    assert len(added) == 1
    labels, confidences = zip(*lowland.load(run).predict(row["path"] for row in rows), strict=True)
    assert [row["label"] for row in rows] == list(labels)
    np.testing.assert_allclose([float(row["confidence"]) for row in rows], confidences, atol=1e-4)


def test_of_a_huge_pool_only_a_sample_is_embedded(photos, backbone, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "MOST_UNLABELED", 30)
    monkeypatch.setattr(experiment, "MOST_UNLABELED_OF_A_CLASS", 1)
    rest = write_images(tmp_path / "rest", ["cat", "dog"], count=40, seed=1)
    added = record_calls(monkeypatch, FeatureStore, "add")
    keys = "ssl/dinov2", f"data.source={photos}", f"data.unlabeled={rest}", *backbone
    printed = cli("train", *keys, "--out", tmp_path / "run")
    assert ("a sample of 50" in printed.err, "accuracy 100.0%" in printed.out) == (True, True)
    assert sum(len(features) for _, features in added) == 20 + 30
    assert lowland.train(*keys, "method=fixmatch", "steps=2", out=tmp_path / "trained").cross_validation["images"] == 20


def test_predict_refuses_a_dark_deep_image_whose_features_are_stored(photos, backbone, cli, tmp_path):
    for number, path in enumerate(sorted(photos.rglob("*.png"))):
        Image.fromarray(np.asarray(scene(number, 16).convert("L"), np.uint16) * (257 if number else 16)).save(path)
    run = lowland.train("ssl/dinov2", f"data.source={photos}", *backbone, out=tmp_path / "run").path
    printed = cli("predict", run, photos, code=2)
    assert (len(rows_of(printed.out)), "nearly black" in printed.err) == (19, True)
