"""The averages that need no validation, against the iterates themselves."""

import pytest
import torch

import lowland
from lowland.run.recipes import load_recipe
from tests.helpers import make_step, same_bits, snapshot, tiny, weights_of


def iterates(*arguments, count):
    step, batches = make_step(*arguments, f"steps={count}", "optimizer.lr=0.01", count=count)
    states = [snapshot(step.network.model)]
    for index, batch in enumerate(batches):
        step(batch, index)
        states.append(snapshot(step.network.model))
    return step, states, batches


def test_ermpp_trains_the_head_first_and_then_averages_all_iterates():
    recipe = load_recipe("domaingen/ermpp")
    assert (recipe.settings.optimizer.head_only, recipe.parts["sma"].from_step) == (500, 600)
    step, states, _ = iterates(*tiny("domaingen", "sma", "optimizer.head_only=3", "sma.from_step=4"), count=8)
    assert [torch.equal(state["0.weight"], states[0]["0.weight"]) for state in states] == [True] * 4 + [False] * 5
    assert not torch.equal(states[1]["7.weight"], states[0]["7.weight"])
    for name, weight in step.average.model.named_parameters():
        torch.testing.assert_close(weight, torch.stack([state[name] for state in states[5:]]).mean(0))


def test_the_average_measures_batchnorm_statistics_of_its_own():
    step, states, batches = iterates(*tiny("domaingen", "sma", "sma.from_step=0"), count=3)
    expected = torch.zeros(4)
    for done, batch in enumerate(batches, 1):
        kernel, bias = (
            torch.stack([state[name] for state in states[1 : done + 1]]).mean(0) for name in ("0.weight", "0.bias")
        )
        expected = expected.lerp(torch.conv2d(torch.cat(batch.labeled), kernel, bias, padding=1).mean((0, 2, 3)), 0.1)
    torch.testing.assert_close(step.average.model[1].running_mean, expected)


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_wiseft_ends_between_the_fitted_start_and_the_last_weights(alpha, tmp_path):
    def weights(name, *keys):
        lowland.train(*tiny("ssl", *keys, "model.fit_head=true", "ema=null"), out=tmp_path / name)
        return {name: each for name, each in weights_of(tmp_path / name).items() if each.is_floating_point()}

    first, last = weights("first", "erm", "steps=0"), weights("last", "erm")
    found = weights("between", "wiseft", f"wiseft.alpha={alpha}")
    torch.testing.assert_close(found, {name: (1 - alpha) * first[name] + alpha * last[name] for name in first})
    assert (same_bits(found, first), same_bits(found, last)) == (alpha == 0, alpha == 1)


def test_wiseft_refuses_a_random_head_and_a_random_trunk(refusal, tmp_path):
    keys = tiny("ssl", "wiseft", "model={name: cnn-2, fit_head: true}")
    assert "which are random" in refusal("train", *keys, "--out", tmp_path)
    assert "model.fit_head" in refusal("train", "ssl/digits", "method=wiseft")
