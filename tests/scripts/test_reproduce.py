import json
import re

import pytest

from lowland.data.benchmarks import BENCHMARKS
from lowland.run.recipes import load_recipe
from scripts.reproduce import TABLES, main
from tests.helpers import slow_but
from tests.inputs import domain_folders, write_images, write_mnist

SMALL = "batch_size=2", "data.image_size=8", "model.name=cnn-1", "model.pretrained=false", "workers=0"
PUBLISHED = {
    ("clip-zero-shot", "pacs"): 96.1,
    ("clip-zero-shot", "cifar10"): 90.8,
    ("clip-zero-shot", "cifar100"): 66.9,
    ("clip-trained", "pacs"): 96.6,
    ("dinov2-linear", "cifar10"): 97.7,
    ("rotated-mnist", "mnist"): 98.0,
    ("colored-mnist", "mnist"): 51.5,
}


def stand_in(recipe, folder):
    """Returns a folder of few images in the form of the recipe's data."""
    settings = load_recipe(recipe, "data.source=digits").settings
    if settings.data.make:
        return write_mnist(folder, count=6)
    if settings.has_domains:
        return write_images(folder, domain_folders(BENCHMARKS["PACS"].domains))
    held_out = "val" if "imagenet" in recipe else "test"
    return write_images(folder, [f"{split}/{name}" for split in ("train", held_out) for name in ("cat", "dog")], 10)


SETS = [(table, name) for table in TABLES for name in TABLES[table].sweeps]
FIRST_SETS = [(table, name) for table, name in SETS if TABLES[table].reproduces or name == min(TABLES[table].sweeps)]


@pytest.mark.parametrize("which", slow_but(SETS, *FIRST_SETS), ids="-".join)
def test_a_table_has_a_figure_in_every_cell(which, backbone, clip, capsys, tmp_path, monkeypatch):
    table, name = TABLES[which[0]], which[1]
    recipe = table.sweeps[name][0].split()[0]
    model = load_recipe(recipe, "data.source=digits").settings.model
    keys = [*clip, "batch_size=2"] if model.fit_head == "text" else [*backbone] if model.frozen else [*SMALL]
    keys += [f"data.source={stand_in(recipe, tmp_path / name)}", "data.unlabeled_ratio=1"]
    if "few-labels" in which[0]:
        keys.append("data.labels=4")
    if "imagenet" in recipe:
        keys.append("data.augment=null")
    if which[0].startswith("sft"):
        keys.append("data.test_domain=sketch")
    monkeypatch.setattr("scripts.reproduce.estimate_seconds", lambda jobs: 60 * 2**20)
    assert main([which[0], *keys, f"--only={name}", "--minutes=1", f"--out={tmp_path}"]) == 0

    printed, results = capsys.readouterr().out, [json.loads(path.read_text()) for path in tmp_path.rglob("result.json")]
    assert results
    assert all(f"{100 * each[table.metric]:.1f}" in printed for each in results)
    assert not re.search(r"n/a|\*", printed)
    if table.reproduces:
        ours, published, difference = (line.split("  ")[-1] for line in printed.splitlines()[1:])
        assert float(difference) == pytest.approx(float(ours) - float(published))
        assert float(published) == PUBLISHED[which]


def test_one_source_is_not_taken_for_several_sets(capsys):
    assert main(["clip-zero-shot", "data.source=digits"]) == 2
    assert "--only: pacs, cifar10, cifar100" in capsys.readouterr().err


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


def test_a_whole_table_has_its_seeds_and_domains(clip, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("lowland.commands.sweep.estimate.TIMED_SECONDS", 0)
    source = f"data.source={write_images(tmp_path / 'data', domain_folders())}"
    assert main(["sft-ablation", source, *clip, "batch_size=2", "--dry-run", f"--out={tmp_path}"]) == 0
    assert capsys.readouterr().out.startswith("36 runs in ")
    assert main(["sft-ablation", "--only=pacs"]) == 2
