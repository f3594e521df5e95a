import json
from statistics import fmean

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import lowland
from lowland.common.methods.swad import Swad, SwadAverage
from lowland.common.step import Step
from lowland.curvature.landscape import Landscape
from lowland.models.scoring import EvalLoader
from tests.helpers import log_of, make_experiment, same_bits, snapshot, tiny, trained_weights_of, weights_of

EVERY = 4


def window_by_the_rule(losses):
    """The first and last step, with an evaluation after every fourth."""
    opens = next((i for i in range(len(losses) - 2) if losses[i] == min(losses[i : i + 3])), None)
    if opens is None:
        return EVERY * len(losses), EVERY * len(losses)
    limit = 1.3 * fmean(losses[opens : opens + 3])
    high = (i for i in range(opens + 1, len(losses) - 5) if min(losses[i : i + 6]) > limit)
    return EVERY * (opens + 1), EVERY * next(high, len(losses))


def test_the_window_follows_its_rule_through_any_losses_and_any_resume():
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(150):
        losses = np.exp(np.cumsum(random.normal(np.linspace(-0.5, 0.4, 16), 0.3)))[: random.integers(1, 17)].tolist()
        model, weights = torch.nn.Linear(1, 1, bias=False).double(), random.normal(size=EVERY * len(losses))
        window = SwadAverage(model, Swad())
        for step, weight in enumerate(weights):
            torch.nn.init.constant_(model.weight, weight)
            window.update({})
            if (step + 1) % EVERY == 0:
                window.observe(losses[step // EVERY], step + 1)
            if random.random() < 0.1:
                state, window = window.state_dict(), SwadAverage(model, Swad())
                window.load_state_dict(state)
        first, last = window_by_the_rule(losses)
        assert window.model.weight.item() == pytest.approx(weights[first - 1 : last].mean())
        outcomes.add((bool(window.steps), window.closed))
    assert outcomes == {(False, False), (True, False), (True, True)}


def test_a_run_saves_and_reports_the_average_of_its_window(cli, tmp_path, monkeypatch):
    states, call = [], Step.__call__
    monkeypatch.setattr(
        Step, "__call__", lambda step, *rest: call(step, *rest) or states.append(snapshot(step.network.model))
    )
    arguments = tiny("domaingen", "swad", "model.name=cnn-2", "steps=6", "swad.tolerance=100", "swad.every=null")
    result = lowland.train(*arguments, out=tmp_path)
    assert (result.selection, result.step, log_of(tmp_path)[-1]["swad/steps_averaged"]) == ("swad", 6, 5)
    for name, found in trained_weights_of(tmp_path).items():
        if found.is_floating_point():
            torch.testing.assert_close(found, torch.stack([state[name] for state in states[1:]]).mean(0))
    assert json.loads(cli("report", tmp_path, "--format", "json").out)[0]["mean"] == result.accuracy

    experiment, loaded = make_experiment(*arguments), lowland.load(tmp_path)
    loaded._model.load_state_dict(states[-1])
    domains = experiment.by_domain(experiment.split.val).values()
    each = [
        Landscape.of(
            loaded._model, experiment.table, EvalLoader(experiment.table.images, loaded.backbone.preprocessing), rows
        )
        for rows in domains
    ]
    expected = fmean(cross_entropy(one.model(one.images), one.labels).item() for one in each)
    assert log_of(tmp_path)[-1]["swad/validation_loss"] == pytest.approx(expected)


def test_validations_between_evaluations_give_the_window_that_as_many_evaluations_would(tmp_path):
    arguments = tiny(
        "ssl", "swad", "steps=7", "log_every=7", "swad.opens_after=2", "swad.tolerance=100", "optimizer.lr=1"
    )
    lowland.train(*arguments, "evaluate_every=2", "swad.every=null", out=tmp_path / "evaluated")
    lowland.train(*arguments, "evaluate_every=7", "swad.every=2", out=tmp_path / "looked")
    evaluated, looked = log_of(tmp_path / "evaluated"), log_of(tmp_path / "looked")
    assert [line["swad/validation_loss"] for line in looked] == [line["swad/validation_loss"] for line in evaluated]
    assert ["accuracy/test" in line for line in looked] == [False, False, False, True]
    assert looked[-1]["swad/steps_averaged"] > 1
    assert same_bits(weights_of(tmp_path / "evaluated"), weights_of(tmp_path / "looked"))


def test_a_window_that_never_opens_gives_the_last_weights_and_says_so(cli, tmp_path):
    printed = cli("train", *tiny("ssl", "swad", "swad.opens_after=3"), "--out", tmp_path)
    assert "never opened" in printed.err
    assert "selection: last" in printed.out
    last = torch.load(tmp_path / "checkpoint.pt")["step"]["model"]["weights"]
    assert torch.equal(weights_of(tmp_path)["0.weight"], last["0.weight"])


def test_it_needs_validation_images(refusal, tmp_path):
    assert "Set data.val" in refusal("train", "ssl/digits", "method=swad", "--out", tmp_path / "run")
