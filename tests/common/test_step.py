"""Each way of combining parts, against the same step written out plainly on a copy of the model."""

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from torch.nn.utils import parameters_to_vector

from tests.helpers import (
    PLAIN,
    flat_gradient,
    gradients_of,
    make_step,
    moved,
    record_searches,
    same_bits,
    snapshot,
    tiny,
)


@pytest.mark.parametrize("objective", ["erm", "fixmatch"])
@pytest.mark.parametrize("rest", ["", "+sam", "+iam-s", "+iam", "+sam+iam", "+iam-s+iam"])
def test_the_gradient_is_that_of_the_loss_at_the_offset_plus_that_of_the_penalty(objective, rest, monkeypatch):
    penalized = rest.endswith("+iam")
    overrides = ["iam.beta=30"] * penalized + ["fixmatch.threshold=0.125"] * (objective == "fixmatch")
    step, (batch,) = make_step(*tiny("ssl", objective + rest, PLAIN, *overrides))
    model, searches = step.network.model, record_searches(monkeypatch)
    found = gradients_of(step, batch).model
    assert len(searches) == ("iam" in rest)
    assert bool(batch.weak) == ("iam" in rest or objective == "fixmatch")

    def loss_gradient(at):
        loss = cross_entropy(at(batch.labeled[0]), batch.labels)
        if objective == "fixmatch":
            confidence, guesses = model(batch.weak[0]).detach().softmax(1).max(1)
            loss += (cross_entropy(at(batch.strong[0]), guesses, reduction="none") * (confidence >= 0.125)).mean()
        return flat_gradient(loss, at)

    expected = loss_gradient(model)
    if "sam" in rest:
        expected = loss_gradient(moved(model, 0.05 * expected / expected.norm()))
    if "iam-s" in rest:
        expected = loss_gradient(moved(model, searches[0].perturbation))
    if penalized:
        images, other = torch.cat(batch.labeled + batch.weak), moved(model, searches[0].perturbation)
        kl = kl_div(other(images).log_softmax(1), model(images).log_softmax(1), log_target=True, reduction="batchmean")
        both = torch.autograd.grad(kl, [*model.parameters(), *other.parameters()])
        expected += 30 * parameters_to_vector(both).view(2, -1).sum(0)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_with_every_label_known_the_penalty_draws_no_unlabeled_batch():
    _, (batch,) = make_step(*tiny("ssl", "iam", "data.labels=null"))
    assert batch.weak == []


def test_the_average_covers_weights_and_statistics_and_warms_up():
    step, batches = make_step(*tiny("ssl", "erm", "ema=0.2"), count=3)
    expected = snapshot(step.network.model)
    for index, (batch, decay) in enumerate(zip(batches, [1 / 10, 2 / 11, 0.2], strict=True)):
        step(batch, index)
        expected = {
            name: decay * expected[name] + (1 - decay) * now for name, now in snapshot(step.network.model).items()
        }
    for name, found in step.average.model.state_dict().items():
        if found.is_floating_point():
            torch.testing.assert_close(found, expected[name])


@pytest.mark.parametrize("method", ["erm", "fixmatch+sam+iam+sft"])
def test_an_fp16_overflow_skips_the_update_and_lowers_the_scale(method):
    step, (batch,) = make_step(*tiny("ssl", method, "precision=fp16", PLAIN))
    before, scale = snapshot(step.network.model), step.network.loss_scale
    scale.scale.fill_(2.0**24)
    step(batch, 0)
    assert same_bits(before, snapshot(step.network.model))
    assert scale.scale == 2.0**23
    for _ in range(14):
        step(batch, 1)
    assert not same_bits(before, snapshot(step.network.model))
    assert all(weight.isfinite().all() for weight in step.network.weights.values())
    assert not step.diverged()


@pytest.mark.parametrize(("method", "fine"), [("iam", "iam.rho=0.001"), ("iam-s", "iam-s.noise=0.01")])
@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_half_precision_touches_the_inconsistency_only_where_it_can_hold_the_offset(method, fine, half):
    def measured(precision, *overrides):
        step, (batch,) = make_step(*tiny("ssl", method, f"precision={precision}", *overrides))
        gradients_of(step, batch)
        return step.meter.read()

    coarse, exact = measured(half, fine), measured("fp32", fine)
    assert coarse["inconsistency/S"] == exact["inconsistency/S"]
    assert coarse["loss/labeled"] != exact["loss/labeled"]
    assert 0 < abs(measured(half)["inconsistency/S"] / measured("fp32")["inconsistency/S"] - 1) < 0.02
