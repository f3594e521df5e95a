import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

import lowland
from lowland.data.preprocessing import Preprocessing
from lowland.models.backbone import Backbone
from lowland.models.embedding import FeatureStore, embed
from lowland.models.scoring import EvalLoader
from lowland.models.settings import ModelSettings
from tests.helpers import CPU, make_experiment, record_calls
from tests.inputs import paint

PREPROCESSING = Preprocessing(8, (0.5,), (0.5,))


@pytest.fixture
def embedded(tmp_path, monkeypatch):
    """Checks the features of some rows, and gives how many images went through the trunk."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    table, calls = make_experiment("ssl/digits").table, record_calls(monkeypatch, EvalLoader, "pixels")

    def run(trunk, rows, preprocessing=PREPROCESSING):
        calls.clear()
        backbone = Backbone(nn.Sequential(trunk, nn.Linear(5, 2)), preprocessing, ModelSettings(), head="1")
        features = embed(backbone, table, np.array(rows), 0)[np.array(rows)]
        count = sum(len(pixels) for _, pixels in calls)
        images = torch.cat(list(EvalLoader(table.images, preprocessing).load(np.array(rows), CPU, 0)))
        torch.testing.assert_close(features, trunk(images).detach())
        return count

    return run


def trunk_of(activation=nn.Tanh, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 5), activation())


def test_each_image_is_embedded_once_in_any_order(embedded):
    assert embedded(trunk_of(), [5, 3, 5, 9]) == 3
    assert embedded(trunk_of(), [9, 1, 3]) == 1


def test_other_weights_code_or_preprocessing_are_not_served_from_the_cache(embedded):
    assert embedded(trunk_of(), [1, 2]) == 2
    assert embedded(trunk_of(seed=1), [1, 2]) == 2
    assert embedded(trunk_of(nn.ReLU), [1, 2]) == 2
    assert embedded(trunk_of(), [1, 2], Preprocessing(8, (0.4,), (0.5,))) == 2


def test_a_damaged_entry_costs_only_its_own_image(embedded, tmp_path):
    assert embedded(trunk_of(), range(512)) == 512
    (path,) = tmp_path.rglob("features-*")
    with closing(sqlite3.connect(path)) as database:
        database.execute("UPDATE entries SET value = zeroblob(20) WHERE key = (SELECT max(key) FROM entries)")
        database.commit()
    assert embedded(trunk_of(), range(512)) == 1


def test_it_works_where_no_cache_can_be_written(embedded, tmp_path):
    (tmp_path / "lowland").write_text("a file")
    assert embedded(trunk_of(), [1]) == embedded(trunk_of(), [1]) == 1


def test_pythons_predict_finds_the_features_that_training_stored(backbone, tmp_path, monkeypatch):
    photos = paint(tmp_path / "photos", ["red", "green"], 3, seed=0)
    model = lowland.load(lowland.train("ssl/dinov2", *backbone, f"data.source={photos}", out=tmp_path / "run").path)
    added, paths = record_calls(monkeypatch, FeatureStore, "add"), sorted(photos.glob("*/*"))
    monkeypatch.setattr(model, "prepare", None)
    assert [each.label for each in model.predict(paths)] == ["green"] * 3 + ["red"] * 3
    assert not added
