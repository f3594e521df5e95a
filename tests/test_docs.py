import re
import shlex
from pathlib import Path

import pytest

import lowland
from lowland.cli import _parse
from lowland.recipes import files, load_recipe
from lowland.recipes.keys import split_overrides
from lowland.registry import PARTS, parts_of
from scripts.recipe_keys import page
from tests.helpers import TINY, log_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_page_of_recipe_keys_is_up_to_date():
    assert (ROOT / "docs/recipe-keys.md").read_text("utf-8") == page()


def test_links_lead_somewhere():
    links = [(path, target) for path in PAGES for target in re.findall(r"\]\(([^)#:]+)[#)]", path.read_text("utf-8"))]
    assert links
    assert [(path.name, target) for path, target in links if not (path.parent / target).exists()] == []


def commands():
    text = "\n".join(path.read_text("utf-8") for path in PAGES if path.stem != "new-objective").replace("\\\n", " ")
    return re.findall(r"^(?:lowland|scripts/run) (\w[^#>\n]*)", text, re.MULTILINE)


@pytest.mark.parametrize("command", commands())
def test_a_documented_command_has_valid_flags_and_keys(command):
    arguments = _parse(shlex.split(command))
    if getattr(arguments, "recipe", None) in files.bundled():
        values = split_overrides(arguments.overrides)
        methods = values.pop("method", "").split(",")
        last_values = {key: re.sub(r"^[^\[{]*,", "", text) for key, text in values.items()}
        used = set()
        for method in methods:  # in a sweep, a part's keys are for the methods that have it
            absent = set(PARTS) - set(parts_of(method)) if method else set()
            own = {key: f"{key}={text}" for key, text in last_values.items() if key.split(".")[0] not in absent}
            recipe = load_recipe(arguments.recipe, *own.values(), *[f"method={method}"] * bool(method))
            assert recipe.settings.task == arguments.recipe.split("/")[0]
            used |= own.keys()
        assert used == values.keys()


def test_the_python_page_covers_the_public_api():
    assert set(re.findall(r"lowland\.([a-z_]+)\(", (ROOT / "docs/python.md").read_text("utf-8"))) == set(
        lowland.__all__
    )


def test_the_new_objective_of_the_tutorial_passes_its_test_and_trains(cli, tmp_path, monkeypatch):
    text, names = (ROOT / "docs/new-objective.md").read_text("utf-8"), {}
    objective, registration, its_test = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(objective, names)
    for name, part in eval(f"{{{registration.splitlines()[-1]}}}", names).items():
        monkeypatch.setitem(PARTS, name, part)
    exec(its_test, names)
    next(value for name, value in names.items() if name.startswith("test_"))()
    for index, command in enumerate(re.findall(r"^lowland (train .*)", text, re.MULTILINE)):
        cli(*shlex.split(command), *TINY, "--out", tmp_path / str(index))
        assert log_of(tmp_path / str(index))[-1]["loss/entropy"] > 0
    assert index == 1
