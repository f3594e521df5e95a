import pytest

from lowland.commands.sweep.plan import draw_settings
from lowland.common.part import LatePart
from lowland.run.recipes import load_recipe
from lowland.run.registry import PARTS
from lowland.utils.messages import InputError

LATE = {"irm": 500, "vrex": 500, "fishr": 1500, "eqrm": 2500, "sma": 100, "simmatch": 1024}


@pytest.mark.parametrize("name", [name for name, part in PARTS.items() if issubclass(part, LatePart)])
def test_a_part_sets_in_within_any_run_and_at_its_published_step_in_a_long_one(name, refusal, tmp_path):
    assert load_recipe("domaingen/pacs", f"method={name}", "steps=15000").parts[name].from_step == LATE[name]
    for steps in (1, 20, 300):
        recipe = load_recipe("domaingen/digits", f"method={name}", f"steps={steps}")
        drawn = [draw_settings(recipe, draw, ()).get(f"{name}.from_step", 0) for draw in range(20)]
        assert max(recipe.parts[name].from_step, *drawn) < steps
    keys = f"method={name}", "steps=20", f"{name}.from_step=20"
    assert "is never reached" in refusal("train", "domaingen/digits", *keys, "--out", tmp_path)


@pytest.mark.parametrize(
    ("key", "short", "published"),
    [
        ("irm.weight", 0.13, 100),
        ("vrex.weight", 1.1, 10),
        ("fishr.weight", 12, 1000),
        ("eqrm.lr_factor", 0.44, 0.02),
        ("mixup.alpha", 0.022, 0.2),
    ],
)
def test_a_harsh_key_is_mild_in_a_short_run_and_as_published_in_a_long_one(key, short, published):
    name, field = key.split(".")
    for keys, value in ((["steps=200"], short), ([], published), (["steps=15001"], published), ([f"{key}=3"], 3)):
        assert getattr(load_recipe("domaingen/pacs", f"method={name}", *keys).parts[name], field) == value


def test_swad_brings_a_constant_rate_and_enough_validations():
    recipe = load_recipe("domaingen/digits", "method=swad")
    assert (recipe.settings.optimizer.schedule, recipe.parts["swad"].every) == ("constant", 10)
    with pytest.raises(InputError, match=r"swad\.constant_rate=false"):
        load_recipe("domaingen/digits", "method=swad", "optimizer.schedule=step")
    assert (
        load_recipe("domaingen/digits", "method=swad", "swad.constant_rate=false").settings.optimizer.schedule
        == "cosine"
    )


@pytest.mark.parametrize(
    ("keys", "said"),
    [(["method=wiseft", "model.fit_head=probe"], "which are random"), (["method=erm+debiaspl"], "nothing")],
)
def test_a_part_that_cannot_do_what_its_name_says_is_refused(keys, said, refusal, tmp_path):
    assert said in refusal("train", "domaingen/digits", *keys, "--out", tmp_path)
