import re
import shlex

import pytest

import lowland
from lowland.registry import PARTS
from scripts.recipe_keys import page
from tests.helpers import PAGES, ROOT, TINY, log_of


def test_the_page_of_recipe_keys_is_up_to_date():
    assert (ROOT / "docs/recipe-keys.md").read_text("utf-8") == page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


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
