"""`data.adapt`: the held-out domain's images are trained on, and its labels are not."""

import csv
import json

import numpy as np
import pytest

import lowland
from tests.helpers import make_experiment, same_bits, tiny, weights_of
from tests.inputs import domain_folders, write_images, write_manifest

ADAPT = "data.adapt=true", "data.labels=null"


def test_the_same_images_are_scored_and_the_whole_domain_is_the_pool():
    adapted, plain = (make_experiment(*tiny("domaingen", "dann", *keys)) for keys in (ADAPT, ADAPT[1:]))
    for role in ("labeled", "val", "test", "oracle"):
        assert np.array_equal(getattr(adapted.split, role), getattr(plain.split, role))
    assert sorted(adapted.trainer.unlabeled) == sorted([*plain.split.test, *plain.split.oracle])
    assert np.array_equal(adapted.split.training, plain.split.pool)


@pytest.mark.parametrize(
    "keys", ["dann", "cdann", "coral+sam", "fixmatch+iam", "erm model.frozen=true model.fit_head=propagate"]
)
def test_scrambling_its_labels_changes_no_weight_but_leaving_its_images_out_does(keys, tmp_path):
    root = write_images(tmp_path / "images", domain_folders(classes=("ant", "cat", "dog")), count=8)
    rows = [{"path": path, "label": path.parts[-2], "domain": path.parts[-3]} for path in sorted(root.rglob("*.png"))]
    labels = iter(np.random.default_rng(0).permutation([row["label"] for row in rows if row["domain"] == "sketch"]))
    scrambled = [row | {"label": next(labels)} if row["domain"] == "sketch" else row for row in rows]
    scrambled.sort(key=lambda row: (row["domain"], row["label"]))  # as if the files had moved

    def weights(name, rows, adapt):
        data = f"data.source={write_manifest(tmp_path / f'{name}.csv', rows)}", "data.test_domain=sketch"
        own = f"data.adapt={adapt}", "data.labels=9", "data.val=0.2"
        lowland.train(*tiny("domaingen", *keys.split(), *data, *own), out=tmp_path / name)
        return weights_of(tmp_path / name)

    honest = weights("honest", rows, True)
    assert same_bits(honest, weights("scrambled", scrambled, True))
    assert not same_bits(honest, weights("plain", rows, False))


def test_every_report_says_so_and_keeps_such_runs_apart(cli, tmp_path):
    data = f"data.source={write_images(tmp_path / 'images', domain_folders(), count=10)}", "data.test_domain=sketch"
    for adapt in (False, True):
        keys = tiny("domaingen", "coral", *data, "data.labels=null", f"data.adapt={adapt}")
        result = lowland.train(*keys, out=tmp_path / f"runs/{adapt}")
        assert (result.adapted_to, "after adapting to sketch" in str(result)) == (["sketch"] * adapt, adapt)
        assert ("after adapting" in cli("evaluate", result.path, "--trust-code").out) == adapt
    for options in ([], ["--format", "markdown"], ["--format", "latex"], ["--columns", "dataset"]):
        text = cli("report", tmp_path / "runs", *options).out
        assert (text.count("of one seed"), text.count("adapted")) == (2, 1)
    records = json.loads(cli("report", tmp_path / "runs", "--format", "json").out)
    assert [(record["adapt"], record["runs"]) for record in records] == [(False, 1), (True, 1)]
    table = csv.DictReader(cli("report", tmp_path / "runs", "--format", "csv").out.splitlines())
    assert [row["adapt"] for row in table] == ["False", "True"]


def test_one_source_is_enough_for_a_part_that_adapts(refusal, tmp_path):
    source = f"data.source={write_images(tmp_path / 'images', domain_folders(('art', 'photo')))}"
    keys = source, "data.test_domain=photo", *ADAPT
    assert lowland.train(*tiny("domaingen", "dann+coral", *keys), out=tmp_path / "run").adapted_to == ["photo"]
    assert "compares two source domains" in refusal("train", *tiny("domaingen", "dann+vrex", *keys))


def test_adapting_to_nothing_is_refused_and_with_nothing_is_warned_of(cli, refusal):
    assert "needs a domain to adapt to" in refusal("train", "domaingen/digits", "data.adapt=true")
    checked = cli("check", *tiny("domaingen", "erm", *ADAPT))
    assert "data.adapt changes nothing" in checked.err
    assert "share one with a held-out image: none" in checked.out
