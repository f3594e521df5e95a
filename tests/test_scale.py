"""Many classes, domains or runs."""

import numpy as np
import pytest
import torch

import lowland
from lowland.heads import linear
from tests.helpers import PLAIN, tiny
from tests.inputs import write_images


@pytest.mark.slow
def test_nothing_that_a_run_stores_grows_with_the_square_of_its_classes(cli, tmp_path):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (6000, 8, 8), np.uint8), np.arange(6000) % 3000
    np.savez(tmp_path / "many.npz", images=pixels, labels=labels)
    keys = f"data.source={tmp_path / 'many.npz'}", "data.labels=null", "data.test=0.5", "data.group=null", "steps=1"
    run = lowland.train(*tiny("ssl", "erm", "model.name=cnn-1", *keys), out=tmp_path / "run").path
    cli("evaluate", run, "--html", run / "page.html")
    assert max(path.stat().st_size for path in run.iterdir()) < 3000**2 / 4


def test_a_head_that_is_fitted_in_chunks_is_the_same(monkeypatch):
    features, labels = torch.randn(50, 4, generator=torch.Generator().manual_seed(0)), torch.arange(50) % 7 % 4
    whole = linear.logistic_head(features, labels, 4)
    monkeypatch.setattr(linear, "VALUES_AT_ONCE", 256)
    torch.testing.assert_close(linear.logistic_head(features, labels, 4).weight, whole.weight, atol=1e-3, rtol=0)


def test_check_lists_many_domains_in_rows(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(
        tmp_path / "sites", [f"site{number}/{name}" for number in range(60) for name in ("cat", "dog")], count=3
    )
    out = cli(
        "check", *tiny("domaingen", "erm", PLAIN, "data.source=sites", "data.labels=null", "data.test_domain=site1")
    ).out
    assert "site59: 6, in 2 classes" in out
    assert max(map(len, out.splitlines())) < 100


@pytest.mark.parametrize(
    "options",
    [
        [f"{key}={','.join(map(str, range(1, 100)))}" for key in ("steps", "batch_size", "seed")],
        ["--seeds", 10**9],
        ["--search", 10_000],
    ],
)
def test_a_huge_sweep_is_refused_before_it_is_spelled_out(options, refusal, tmp_path):
    assert "the limit is 50,000" in refusal("sweep", "domaingen/digits", *options, "--out", tmp_path / "runs")
