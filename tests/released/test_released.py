"""What users stored with a release, and wrote against it, still works.

The runs were stored on another CPU, whose rounding may differ. `scripts/released.py compare` checks the bits.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from scripts.released import OWN_DATA, WITH_STATE, outcome, predictions, train, train_on
from tests.helpers import catalog_of, rows_of

HERE = Path(__file__).parent


@pytest.fixture(scope="module", params=sorted(HERE.glob("*.tar.xz")), ids=lambda path: path.name.split(".")[0])
def stored(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-xf", request.param, "-C", root], check=True)
    return dict(zip(WITH_STATE, sorted(root.iterdir()), strict=True))


def assert_same(ours, theirs, counts):
    ours, theirs = outcome(ours), outcome(theirs)
    assert ours.keys() == theirs.keys()
    for key in filter(counts, ours):
        torch.testing.assert_close(ours[key], theirs[key], rtol=1e-3, atol=5e-4, msg=key)


@pytest.mark.parametrize("run", WITH_STATE)
def test_a_stored_run_predicts_and_resumes(run, stored, tmp_path, capsys):
    folder = stored[run]
    torch.testing.assert_close(
        predictions(folder / "finished"), load_file(folder / "predictions.safetensors"), rtol=1e-4, atol=1e-5
    )
    shutil.copytree(folder / "stopped", tmp_path / "resumed")
    train(run, tmp_path / "resumed")
    assert "Resuming at step 13" in capsys.readouterr().err
    assert_same(tmp_path / "resumed", folder / "finished", lambda key: "accuracy" not in key)


def test_stored_runs_make_a_report(stored, cli):
    table = cli("report", *(folder / "finished" for folder in stored.values())).out
    for method in ("fixmatch+iam", "softmatch+iam-s+swad", "simclr", "groupdro+vgd", "sft+swad", "irm", "coral"):
        assert method in table


@pytest.mark.parametrize("source", OWN_DATA)
def test_a_stored_run_keeps_the_rules_that_its_data_was_read_by(source, cli, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    subprocess.run(["tar", "-xf", HERE / "own-data/b120537.tar.xz", "-C", tmp_path / "runs"], check=True)
    monkeypatch.chdir(tmp_path)
    folder, data = Path("runs/runs", source), Path("runs", source)
    for name in ("finished", "stopped"):
        train_on(data, folder / name)
    assert_same(folder / "stopped", folder / "finished", lambda key: "accuracy" not in key)
    accuracy = json.loads((folder / "finished/result.json").read_text())["accuracy"]
    assert cli("evaluate", folder / "finished", f"data.source={data}").out.startswith(f"test accuracy {accuracy:.2%}")
    shown = data if source == "12-bit" else "runs/photos"
    now, then = (
        rows_of(cli("predict", folder / "finished", shown).out),
        rows_of((folder / "predictions.csv").read_text()),
    )
    assert [row | {"confidence": pytest.approx(float(row["confidence"]), abs=1e-4)} for row in then] == [
        row | {"confidence": float(row["confidence"])} for row in now
    ]
    today = catalog_of(data, pixel_range=[0.0, 4095.0]).fingerprint
    assert today != json.loads((folder / "finished/split.json").read_text())["fingerprint"]
