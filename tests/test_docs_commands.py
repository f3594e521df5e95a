"""Runs each page's commands in their order, in an empty folder, at a small size and on stand-in data."""

import re
import shlex
from pathlib import Path

import pytest

from lowland.cli import _parse
from lowland.recipes import load_recipe
from lowland.recipes.keys import COMPUTE_KEYS, parse_value, split_overrides
from tests.helpers import PAGES, domain_folders, write_images

CLASSES = ("cat", "dog")
SMALL = {
    "steps": 2,
    "batch_size": 2,
    "precision": "fp32",
    "compile": "false",
    "workers": 0,
    "data.unlabeled_ratio": 1,
    "data.image_size": 16,
    "model.pretrained": "false",
}
BY_RECIPE = ("model.name", "data.source", "data.labels", "iam.subsample")
SMALLER_OPTIONS = {"--seeds": ["--seeds", "1"], "--search": ["--search", "2"], "--nproc": [], "--jobs": []}
SMALL_MEASURE = ["--images", "2", "--probes", "2"]


def commands_of(page):
    text = page.read_text("utf-8").replace("\\\n", " ")
    return [shlex.split(line) for line in re.findall(r"^(?:lowland|scripts/run) (\w[^#>\n]*)", text, re.MULTILINE)]


def shrunk(words, data):
    """Processes and Slurm have tests of their own, so here their options are only parsed."""
    arguments = _parse(words)
    for option, smaller in SMALLER_OPTIONS.items():
        if option in words:
            words[words.index(option) : words.index(option) + 2] = smaller
    if "--slurm" in words:
        words = [*words[: words.index("--slurm")], "--dry-run"]
    if words[0] == "measure":
        return words + SMALL_MEASURE
    if "recipe" not in arguments:
        return words

    given = split_overrides(arguments.overrides)
    recipe = load_recipe(arguments.recipe, "data.source=digits").settings
    name = given.get("model.name", recipe.model.name)
    small = SMALL | {"model.name": "test_vit" if "vit" in name else "test_resnet" if "resnet" in name else "cnn-1"}
    if not Path(given.get("data.source", "none")).exists():
        small["data.source"] = data / recipe.task
    if parse_value("data.labels", given.get("data.labels", str(recipe.data.labels or "null")).split(",")[0]):
        small["data.labels"] = 4
    if recipe.task == "domaingen":
        small["data.test_domain"] = "sketch"
    if "iam" in given.get("method", recipe.method):
        small["iam.subsample"] = 1
    # What a command sets must be valid, also where it is then replaced.
    for key in given.keys() & small.keys() - {"iam.subsample"}:
        for text in given[key].split(","):
            load_recipe(arguments.recipe, "data.source=digits", f"{key}={text}")
    return words + [f"{key}={value}" for key, value in small.items()]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_of(page) and page.stem != "new-objective"], ids=lambda page: page.stem
)
def test_a_pages_commands_work(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lowland.sweep.estimate.TIMED_SECONDS", 0)
    monkeypatch.setattr("lowland.common.training.loop.Loop._show_confusion", lambda *_: None)  # most of so short a run
    # Folders keep the names that the page gives them.
    monkeypatch.setattr("lowland.recipes.naming.COMPUTE_KEYS", {*COMPUTE_KEYS, *SMALL, *BY_RECIPE})
    data = tmp_path / "stand-ins"
    write_images(data / "ssl", [f"{part}/{name}" for part in ("train", "test") for name in CLASSES])
    write_images(data / "domaingen", domain_folders())
    write_images(Path("sites"), domain_folders())
    for seed, folder in enumerate(("labeled", "rest", "new", "later")):
        write_images(Path("photos", folder), CLASSES, seed=seed)
    for words in commands_of(page):
        assert cli(*shrunk(words, data)).out
