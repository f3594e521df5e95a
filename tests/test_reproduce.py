import json

import pytest

from lowland.recipes import load_recipe
from scripts.reproduce import TABLES, main
from tests.helpers import domain_folders, write_images

SMALL = "batch_size=2", "data.image_size=8", "model.name=cnn-1", "model.pretrained=false", "workers=0"


@pytest.mark.parametrize("table", TABLES)
def test_every_sweep_names_a_recipe_and_keys_that_exist(table):
    for recipe, *keys in (sweep.split() for sweeps in TABLES[table].sweeps.values() for sweep in sweeps):
        assert load_recipe(
            recipe, "data.source=digits", *(f"{k.split('=')[0]}={k.replace('=', ',').split(',')[-1]}" for k in keys)
        )


def test_a_table_shrinks_to_the_minutes_and_finds_its_runs_again(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("scripts.reproduce.estimate_seconds", lambda jobs: 60 * 2**19)
    keys = *SMALL, "data.source=digits", "data.labels=20", "data.unlabeled_ratio=1"
    arguments = ["iam-few-labels", *keys, "--only=cifar10", "--minutes=1", f"--out={tmp_path}"]
    assert main(arguments) == 0
    printed, results = capsys.readouterr().out, [json.loads(path.read_text()) for path in tmp_path.rglob("result.json")]
    assert sorted((each["method"], each["step"]) for each in results) == [
        (method, 2) for method in ("erm", "fixmatch", "fixmatch+iam", "iam")
    ]
    assert all(f"{100 * each['accuracy']:.1f}" in printed for each in results)
    assert "83 after 16,000" in printed
    monkeypatch.setattr("scripts.reproduce.estimate_seconds", lambda jobs: 1)
    assert (main(arguments), capsys.readouterr().out) == (0, printed)


def test_a_whole_table_has_its_seeds_and_domains(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("lowland.sweep.estimate.TIMED_SECONDS", 0)
    source = f"data.source={write_images(tmp_path / 'data', domain_folders())}"
    assert main(["sft-ablation", source, *SMALL, "--dry-run", f"--out={tmp_path}"]) == 0
    assert capsys.readouterr().out.startswith("36 runs in ")
    assert main(["sft-ablation", "--only=pacs"]) == 2
