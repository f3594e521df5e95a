"""A part in a file of the user's own, from a recipe to a table."""

import json
import sys

import pytest

from lowland.run.recipes import changed, load_recipe
from lowland.utils.user_code import code_digest
from tests.helpers import TINY, log_of, tiny
from tests.inputs import write_images

FILE = """
import warnings
from enum import Enum
from typing import Annotated

from lowland.common.methods.kinds import Rule
from lowland.common.objective import AuxiliaryLoss, Goal
from lowland.common.settings import Around

class Norm(Enum):
    L1 = "l1"
    L2 = "l2"

class Mine(AuxiliaryLoss):
    weight: Annotated[float, Around(10)] = 0.1
    classes: tuple[int, int] = (0, 5)
    norm: Norm = Norm.L2

    def goal(self, batch, clean, context):
        return Goal(batch.labeled, lambda logits: {"size": self.weight * logits[:, self.classes].square().mean()})

class Twice(Rule):
    def gradient(self, closure, context):
        return 2 * closure.gradient()

class Needy(Mine):
    depth: int

class Misspelled(AuxiliaryLoss):
    def gaol(self, batch, clean, context): ...

with warnings.catch_warnings(action="ignore"):
    class Typed(Mine):
        uses_unlabeled: bool = True
"""
MINE = "parts.mine=my_parts:Mine"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_parts.py").write_text(FILE)
    (tmp_path / "broken.py").write_text("import math\nmath.tau()")
    yield tmp_path / "my_parts.py"
    sys.modules.pop("my_parts", None)


def remove(file):
    file.unlink()
    del sys.modules["my_parts"]


@pytest.mark.slow
def test_it_trains_on_two_processes_and_its_run_is_read_without_it(file, cli, refusal, tmp_path):
    arguments = *tiny("domaingen", "mine+coral+sam", "model.name=cnn-2", MINE, "mine.classes=[1,3]"), "--out", "run"
    cli("train", *arguments, "--nproc", 2)
    assert min(log_of(tmp_path / "run")[-1][f"loss/{term}"] for term in ("labeled", "size", "penalty")) > 0
    assert "finished" in cli("train", *arguments).err
    assert "mine.weight is 0.1, not 0.2" in refusal("train", *arguments[:-2], "mine.weight=0.2", "--out", "run")

    remove(file)
    file.write_text("raise SystemExit('imported')")
    assert len(cli("predict", "run", write_images(tmp_path / "new", ["any"])).out.splitlines()) == 7
    assert "mine+coral+sam" in cli("report", "run").out
    cli("export", "run", "--format", "onnx", "--out", "model.onnx")
    assert (tmp_path / "model.onnx").exists()
    assert "test accuracy" in cli("evaluate", "run").out
    assert "'my_parts:Mine'. If you trust it, add --trust-code" in refusal("measure", "run")


@pytest.mark.slow
def test_a_sweep_searches_its_ranges_and_pairs_it_with_a_baseline_that_knows_nothing_of_it(file, cli, tmp_path):
    shared = "ssl/digits", *TINY, "data.val=0.05", "--search", 2, "--out", "sweep"
    cli("sweep", shared[0], "method=erm", *shared[1:])
    parts = "parts={mine: my_parts:Mine, twice: my_parts:Twice}"
    assert "2 finished, 4 to go" in cli("sweep", shared[0], "method=erm,mine,twice+sft", parts, *shared[1:]).err
    plans = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("plan.json"))]
    assert [list(plan["recipe"].get("parts", ())) for plan in plans[::2]] == [[], ["mine"], ["twice"]]
    assert 0.01 < plans[2]["drawn"]["mine.weight"] != 0.1

    remove(file)
    for name in ("config.yaml", "result.json"):  # as if it had only been planned
        next(tmp_path.glob(f"sweep/*twice*/seed=0/{name}")).unlink()
    table = cli("report", "sweep", "--baseline", "mine", "--format", "csv").out
    assert [line.split(",")[1] for line in table.splitlines()[1:]] == ["mine", "erm", "twice+sft"]


def test_the_key_is_stored_only_where_it_is_used(file, capsys):
    assert "parts" not in load_recipe("ssl/digits", MINE).sections()
    assert "names no part of yours" in capsys.readouterr().err
    recipe = load_recipe("ssl/digits", "method=mine", MINE, "parts.needy=my_parts:Needy", "mine.norm=l1")
    assert recipe.sections()["parts"] == {"mine": "my_parts:Mine"}
    assert changed(recipe, {"seed": 0}) == recipe


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=mine mine.weight=1", "add parts.NAME=module:Class"),
        ("parts=my_parts:Mine", "must give each part a name"),
        ("parts.mine=my_parts.py", "must be module:Class"),
        ("parts.mine=my_part:Mine", "No module named 'my_part'"),
        ("parts.mine=my_parts:Min", "has no attribute 'Min'"),
        ("parts.mine=my_parts:Norm", "must be a subclass of Objective"),
        ("parts.mine=my_parts:Misspelled", "must have a method named goal"),
        ("parts.mine=my_parts:Typed", "Write `uses_unlabeled = ...` alone"),
        ("parts.mine=broken:Mine", "broken.py, line 2"),
        ("parts.sam=my_parts:Twice", "uses the name 'sam' itself"),
        ("parts.steps=my_parts:Mine", "uses the name 'steps' itself"),
        ("parts.a+b=my_parts:Mine", "must start with a letter"),
        (f"{MINE} mine.weight=1", "method=fixmatch has no mine"),
        (f"{MINE} method=mine mine.wieght=1", "Did you mean 'mine.weight'"),
        (f"{MINE} method=mine mine.weight=heavy", "mine.weight must be a number"),
        ("parts.mine=my_parts:Needy method=mine", "The recipe needs mine.depth"),
    ],
)
def test_a_slip_gets_one_message(overrides, message, file, refusal):
    assert message in refusal("train", "ssl/digits", "method=fixmatch", *overrides.split())


def test_comments_and_layout_make_no_other_method(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    versions = (
        "def f():\n    return 1\n",
        '# Why.\ndef f():\n    """What."""\n\n    return (1)\n',
        "def f():\n    return 2\n",
    )
    for number, text in enumerate(versions):
        (tmp_path / f"version{number}.py").write_text(text)
    first, commented, changed = (code_digest(f"version{number}:f") for number in range(3))
    assert first == commented != changed
