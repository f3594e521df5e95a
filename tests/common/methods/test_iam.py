"""The cheaper forms of IAM, against the same penalty written out plainly."""

from random import Random
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from torch.nn.utils import parameters_to_vector

import lowland
from lowland.common.engine.passes import Pass
from lowland.common.methods.iam import Iam
from lowland.common.settings import Around
from tests.helpers import PLAIN, flat_gradient, gradients_of, make_step, moved, record_searches, tiny


def both_sides(model, images, perturbation):
    """The KL's gradients through its clean and its perturbed side."""
    other = moved(model, perturbation)
    kl = kl_div(other(images).log_softmax(1), model(images).log_softmax(1), log_target=True, reduction="batchmean")
    return parameters_to_vector(torch.autograd.grad(kl, [*model.parameters(), *other.parameters()])).view(2, -1)


def test_a_carried_offset_is_used_with_either_sign_and_then_moves_a_tenth_of_the_way(monkeypatch):
    step, batches = make_step(*tiny("ssl", "iam", PLAIN, "iam.carry=true", "iam.beta=30"), count=9)
    model, memory, offsets, at = step.network.model, step.memory_of("regularizer"), [], Pass.at
    gradients_of(step, batches[0])
    monkeypatch.setattr(Pass, "at", lambda self, perturbation: offsets.append(perturbation) or at(self, perturbation))
    signs = set()
    for index, batch in enumerate(batches[1:], 1):
        before = memory["direction"]
        offsets.clear()
        found = gradients_of(step, batch, index).model
        (perturbation,) = (perturbation for perturbation in offsets if perturbation is not None)
        signs.add(sign := round(float(perturbation @ before) / 0.1))
        torch.testing.assert_close(perturbation, sign * 0.1 * before)

        sides = both_sides(model, torch.cat(batch.labeled + batch.weak), perturbation)
        plain = flat_gradient(cross_entropy(model(batch.labeled[0]), batch.labels), model)
        torch.testing.assert_close(found, plain + 30 * sides.sum(0), atol=1e-5, rtol=1e-4)
        mixed = 0.9 * before + 0.1 * sign * sides[1] / sides[1].norm()
        torch.testing.assert_close(memory["direction"], mixed / mixed.norm())
    assert signs == {-1, 1}


def test_on_fixed_weights_a_carried_offset_finds_the_worst_one():
    step, (batch,) = make_step(*tiny("ssl", "iam", PLAIN, "iam.carry=true", "iam.rho=0.03"))
    for index in range(200):
        step.meter.read()
        gradients_of(step, batch, index)
    torch.manual_seed(0)
    worst = lowland.local_inconsistency(step.network.model, torch.cat(batch.labeled + batch.weak), 0.03, steps=50)
    assert step.meter.read()["inconsistency/S"] == pytest.approx(worst.item(), rel=0.05)


def test_a_subsample_is_the_penalty_of_every_nth_image(monkeypatch):
    step, (batch,) = make_step(*tiny("ssl", "iam", PLAIN, "iam.subsample=2", "iam.beta=30"))
    model, searches = step.network.model, record_searches(monkeypatch)
    found = gradients_of(step, batch).model
    penalty = both_sides(model, torch.cat(batch.labeled + batch.weak)[::2], searches[0].perturbation).sum(0)
    plain = flat_gradient(cross_entropy(model(batch.labeled[0]), batch.labels), model)
    torch.testing.assert_close(found, plain + 30 * penalty, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("weights", "pretrained", "expected"),
    [(1_467_610, False, False), (1_467_610, True, True), (23_401_012, False, True)],
)
def test_only_a_small_fresh_model_takes_the_penalty_in_half_precision(weights, pretrained, expected):
    assert Iam().needs_fp32(SimpleNamespace(size=weights, pretrained=pretrained)) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["iam.subsample=2", "micro_batch=1"], "Set iam.subsample=1."),
        (["iam.carry=true", "perturbation=local"], "one δ for the whole batch"),
        (["iam.carry=true", "method=iam+iam-s"], "share one δ"),
        (["iam.rho=auto", "method=iam+iam-s"], "need a fixed ρ"),
        (["iam.rho=auto", "iam.halve_rho_at=0.5"], "need a fixed ρ"),
    ],
)
def test_a_form_that_cannot_work_is_refused(overrides, message, refusal, tmp_path):
    for command in ("train", "sweep"):
        assert message in refusal(command, *tiny("ssl", "iam", *overrides), "--out", tmp_path / "run")
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("carry", ["false", "true"])
def test_rho_is_halved_at_its_share_of_the_run(carry, monkeypatch):
    step, batches = make_step(
        *tiny("ssl", "iam", PLAIN, "steps=5", "iam.halve_rho_at=0.6", f"iam.carry={carry}"), count=5
    )
    radii, at = [], Pass.at
    monkeypatch.setattr(Pass, "at", lambda self, delta: radii.append(delta.norm().item()) or at(self, delta))
    for index, batch in enumerate(batches):
        step(batch, index)
    assert radii == pytest.approx([0.1, 0.1, 0.1, 0.05, 0.05])


@pytest.mark.parametrize("scale", [1, 30])
def test_auto_finds_the_rho_at_which_s_is_a_twentieth_however_high_the_loss(scale):
    """A target that grows with the loss raises the loss in turn, until a network from scratch is at chance."""
    step, (batch,) = make_step(*tiny("ssl", "iam", PLAIN, "iam.rho=auto", "iam.steps=5", "iam.beta=7"))
    model, images = step.network.model, torch.cat(batch.labeled + batch.weak)
    model[-1].register_forward_hook(lambda module, features, logits: scale * logits)
    for index in range(120):
        gradients_of(step, batch, index)
    rho = step.memory_of("regularizer")["rho"].item()
    assert cross_entropy(model(batch.labeled[0]), batch.labels) > 1
    torch.manual_seed(0)
    found = torch.stack([lowland.local_inconsistency(model, images, rho, 5) for _ in range(20)]).mean()
    assert found.item() == pytest.approx(0.05, rel=0.2)


def test_auto_stays_above_what_half_precision_resolves_and_a_search_leaves_it():
    step, (batch,) = make_step(*tiny("ssl", "iam", PLAIN, "iam.rho=auto", "precision=bf16"))
    step.memory_of("regularizer")["rho"] = torch.tensor(1e-6)
    gradients_of(step, batch)
    assert step.memory_of("regularizer")["rho"].item() == pytest.approx(8e-5 * step.network.size**0.5)
    assert Around(3).draw(Random(0), "auto") == "auto"
