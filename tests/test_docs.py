import re
import subprocess
import sys

import pytest

import lowland
from lowland.run.registry import PARTS
from scripts.recipe_keys import page
from tests.helpers import PAGES, ROOT
from tests.inputs import write_files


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
    text = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("python", "own-loop"))
    assert set(re.findall(r"lowland\.([A-Za-z_]+)\(", text)) == set(lowland.__all__)


def test_the_tutorials_own_test_passes(tmp_path):
    write_files(ROOT / "docs/new-method.md", tmp_path)
    tested = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in tested.stdout


def test_the_readme_counts_the_parts():
    assert set(re.findall(r"(\d+) (?:losses|parts)", (ROOT / "README.md").read_text("utf-8"))) == {str(len(PARTS))}
