"""Each update rule against its formula, on a copy of the model."""

from copy import deepcopy
from functools import partial

import pytest
import scipy.stats
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import lowland
from lowland.common.engine.network import Network
from lowland.common.engine.passes import Pass
from lowland.common.methods.closure import CleanPass, LossClosure
from lowland.common.methods.rules.sde import Sde
from lowland.common.methods.rules.vgd import Vgd
from lowland.common.objective import Goal
from tests.helpers import PLAIN, context_for, flat_gradient, gradients_of, make_step, moved, plain_net, same_steps, tiny


def gradient_at(model, batch, perturbation=0):
    there = moved(model, perturbation)
    return flat_gradient(cross_entropy(there(batch.labeled[0]), batch.labels), there)


def asam(weights, g):
    is_bias = torch.cat([torch.full([each.numel()], each.ndim == 1) for each in plain_net(10, 1).parameters()])
    t = (weights.abs() + 0.01).masked_fill(is_bias, 1)
    return 0.5 * t**2 * g / (t * g).norm()


def fishersam(weights, g):
    h = 1 / (1 + 300 * g**2)
    return 0.1 * h * g / (g @ (h * g)).sqrt()


def sagm(weights, g):
    return 0.05 * g / g.norm() - 0.2 * g


@pytest.mark.parametrize(
    ("perturbation", "overrides"), [(asam, []), (fishersam, ["fishersam.eta=300"]), (sagm, ["sagm.alpha=0.2"])]
)
@pytest.mark.parametrize("pieces", [1, 2])
def test_the_relatives_of_sam_on_a_whole_batch_and_on_each_micro_batch(perturbation, overrides, pieces):
    local = ["perturbation=local", "micro_batch=2"] * (pieces > 1)
    step, (batch,) = make_step(*tiny("ssl", perturbation.__name__, PLAIN, *overrides, *local))
    model, expected = step.network.model, 0
    for images, labels in zip(batch.labeled[0].chunk(pieces), batch.labels.chunk(pieces), strict=True):
        piece = batch._replace(labeled=[images], labels=labels)
        g = gradient_at(model, piece)
        there = gradient_at(model, piece, perturbation(parameters_to_vector(model.parameters()).detach(), g))
        expected += ((g + there) / 2 if perturbation is sagm else there) / pieces
    torch.testing.assert_close(gradients_of(step, batch).model, expected, atol=1e-6, rtol=1e-4)


def unit(a):
    return a / a.norm()


def across(a, b):
    return a - (a @ unit(b)) * unit(b)


def four(at, rho, r):
    g = at(0)
    g1 = at(r * unit(g))
    g2 = at(rho * unit(g1 - g))
    return g, g1, g2, at(rho * unit(g1 - g) + r * unit(g2))


def gsam(at):
    g1 = at(0.5 * unit(at(0)))
    return g1 - 0.3 * across(at(0), g1)


def gam(at):
    g, g1, g2, g3 = four(at, 0.5, 0.3)
    a, b = 0.2 * g1 + 0.8 * g3, g + 0.3 * g2
    return a - 0.4 * across(b, a)


def fad(at):
    g, g1, g2, g3 = four(at, 0.5, 0.5)
    return g + 0.6 * (0.2 * (g1 - g) + 0.8 * (g3 - g2))


@pytest.mark.parametrize(
    ("direction", "keys"),
    [(gsam, "alpha: 0.3"), (gam, "r: 0.3, alpha: 0.2, beta: 0.7, gamma: 0.4"), (fad, "alpha: 0.2, beta: 0.6")],
)
def test_the_rules_that_combine_gradients(direction, keys):
    name = direction.__name__
    step, (batch,) = make_step(*tiny("ssl", name, PLAIN, f"{name}={{rho: 0.5, {keys}}}"))
    expected = direction(partial(gradient_at, step.network.model, batch))
    torch.testing.assert_close(gradients_of(step, batch).model, expected, atol=1e-5, rtol=1e-4)


def test_gsam_leaves_the_perturbed_loss_to_sam_and_its_radius_falls_with_the_rate(offsets):
    keys = "gsam={rho: 0.6, rho_min: 0.2, alpha: 0.4}", "optimizer.schedule=cosine"
    step, (batch,) = make_step(*tiny("ssl", "gsam", PLAIN, *keys))
    for index, rho in ((0, 0.6), (2, 0.4)):
        found, g1 = gradients_of(step, batch, index).model, gradient_at(step.network.model, batch, offsets[-1])
        assert offsets[-1].norm().item() == pytest.approx(rho, rel=1e-4)
        torch.testing.assert_close(found @ g1, g1 @ g1)


@pytest.mark.parametrize("alpha", [0.7, "auto"])
def test_looksam_reuses_the_part_across_the_gradient_at_a_share_of_its_length(alpha):
    step, batches = make_step(*tiny("ssl", "looksam", PLAIN, "looksam.rho=0.5", f"looksam.alpha={alpha}"), count=5)
    for index, batch in enumerate(batches):
        g, found = gradient_at(step.network.model, batch), gradients_of(step, batch, index)
        if index % 3 == 0:
            expected = gradient_at(step.network.model, batch, 0.5 * unit(g))
            v = across(expected, g)
            share = min(1, v.norm() / g.norm()) if alpha == "auto" else alpha
        else:
            expected = g + share * g.norm() * unit(v)
            torch.testing.assert_close((found.model - g).norm(), share * g.norm(), atol=1e-5, rtol=1e-3)
        torch.testing.assert_close(found.model, expected, atol=1e-5, rtol=1e-3)
        step.update(found, step.optimizer.scheduled_lr(index))


@pytest.mark.parametrize("rho", [0, 0.5])
def test_flatmatch_adds_the_labeled_gradient_to_freematchs_uphill_of_the_labels(rho):
    step, (batch,) = make_step(*tiny("ssl", "flatmatch", PLAIN, f"flatmatch.rho={rho}"))
    freematch, _ = make_step(*tiny("ssl", "freematch", PLAIN))
    schedule, labeled = freematch.schedule(0), gradient_at(step.network.model, batch)
    clean = CleanPass(freematch.network, batch.labeled + batch.weak, 0)
    goal = freematch.method.objective.goal(batch, clean, schedule.contexts["freematch"])
    there = moved(step.network.model, rho * unit(labeled))
    terms = goal.terms(there(torch.cat(goal.views)))
    assert terms["unlabeled"] > 0
    torch.testing.assert_close(gradients_of(step, batch).model, labeled + flat_gradient(sum(terms.values()), there))


@pytest.mark.parametrize(
    ("special", "plain"),
    [
        ("gsam gsam.alpha=0", "sam"),
        ("gam gam.alpha=1 gam.beta=1 gam.r=0.3 gam.gamma=0.4", "gsam gsam.rho=0.3 gsam.alpha=0.4"),
        ("fad fad.alpha=1 fad.beta=1", "sam"),
        ("fad fad.beta=0", "erm"),
        ("looksam looksam.every=1", "sam"),
    ],
)
def test_a_rule_reduces_to_a_simpler_one(special, plain):
    same_steps(tiny("ssl", *special.split()), tiny("ssl", *plain.split()))


@pytest.fixture
def offsets(monkeypatch):
    seen, at = [], Pass.run
    monkeypatch.setattr(Pass, "run", lambda self, perturbation: seen.append(perturbation) or at(self, perturbation))
    return seen


@pytest.mark.parametrize(("degrees", "law"), [("null", scipy.stats.norm()), ("3", scipy.stats.t(3))])
def test_vgd_averages_gradients_at_noise_of_the_stated_law(degrees, law, offsets):
    step, (batch,) = make_step(*tiny("ssl", "vgd", PLAIN, "vgd.sigma=0.1", "vgd.draws=8", f"vgd.degrees={degrees}"))
    found = gradients_of(step, batch).model
    torch.testing.assert_close(found, sum(gradient_at(step.network.model, batch, each) for each in offsets) / 8)
    assert scipy.stats.kstest(torch.cat(offsets) / 0.1, law.cdf).pvalue > 0.01
    assert step.method.rule.noise_variance(step.counts, {}) == pytest.approx(0.01 * law.var() / 8)


def closure_of(model, inputs, loss, batch_size=1):
    goal = Goal(inputs, lambda outputs: {"loss": loss(outputs)})
    return LossClosure(CleanPass(Network(model), inputs, 0), {"mine": goal}, batch_size)


def test_vgds_expected_descent_on_a_quadratic_is_its_formula():
    torch.manual_seed(0)
    model, root = torch.nn.Linear(4, 1, bias=False).double(), torch.randn(4, 4).double()
    q, weights, rate, sigma, draws = root.T @ root, model.weight.detach()[0], 0.15, 0.7, 2
    closure = closure_of(model, [root], lambda outputs: outputs.square().sum() / 2)
    rule = Vgd(sigma=sigma, draws=draws)
    after = weights - rate * torch.stack([rule.gradient(closure, context_for(1, step)) for step in range(1500)])
    changes = (((after @ q) * after).sum(1) - weights @ q @ weights) / 2
    g = q @ weights
    of_noise = rate**2 * sigma**2 * torch.trace(q @ q @ q) / (2 * draws)
    stderr = changes.std() / len(changes) ** 0.5
    assert abs(changes.mean() - (-rate * g @ g + rate**2 / 2 * g @ q @ g + of_noise)) < 3 * stderr < of_noise / 5


def test_ivon_follows_its_equations(offsets):
    overrides = "ivon.hessian=0.5", "ivon.beta2=0.99", "ivon.sample_size=null", "optimizer.weight_decay=0.1"
    step, batches = make_step(*tiny("ssl", "ivon", PLAIN, *overrides, "optimizer.schedule=constant"), count=4)
    model = deepcopy(step.network.model)
    d = torch.cat([torch.full((w.numel(),), 0.1 * (w.ndim > 1)) for w in model.parameters()])
    h, momentum, standardized = torch.full_like(d, 0.5), 0, []
    for index, batch in enumerate(batches):
        step(batch, index)
        variance = 1 / (20 * (h + d))
        standardized.append(offsets[-1] / variance.sqrt())
        g = gradient_at(model, batch, offsets[-1])
        estimate = g * offsets[-1] / variance
        momentum = 0.9 * momentum + 0.1 * g
        h = 0.99 * h + 0.01 * estimate + 0.01**2 * (h - estimate) ** 2 / (2 * (h + d))
        pull = momentum / (1 - 0.9 ** (index + 1)) + d * parameters_to_vector(model.parameters()).detach()
        model = moved(model, -0.05 * (0.5 + d) * pull / (h + d))
    torch.testing.assert_close(step.network.model.state_dict(), model.state_dict())
    torch.testing.assert_close(step.memory_of("rule")["precision"], h + d)
    assert scipy.stats.kstest(torch.cat(standardized), "norm").pvalue > 0.01


@pytest.mark.parametrize(("task", "keys"), [("ssl", ()), ("domaingen", ("data.test_domain=75", "steps=100"))])
def test_ivon_learns_at_its_defaults(task, keys, tmp_path):
    keys = "method=ivon", "steps=200", *keys, "precision=fp32", "workers=0"
    assert lowland.train(f"{task}/digits", *keys, out=tmp_path).accuracy > 0.5


def test_ivon_skips_a_step_that_is_not_finite():
    step, (batch,) = make_step(*tiny("ssl", "ivon", PLAIN))
    before = deepcopy((step.network.model.state_dict(), dict(step.memory_of("rule"))))
    step(batch._replace(labeled=[batch.labeled[0] * torch.nan]), 0)
    torch.testing.assert_close((step.network.model.state_dict(), dict(step.memory_of("rule"))), before, atol=0, rtol=0)


@pytest.mark.parametrize("sizes", [[7], [7, 4]])
def test_sde_has_the_mean_and_covariance_of_sgd(sizes):
    """Against every batch of two images from each domain."""
    torch.manual_seed(0)
    model, inputs, labels = torch.nn.Linear(2, 2), torch.randn(sum(sizes), 2), torch.randint(2, (sum(sizes),))
    each = torch.stack([flat_gradient(cross_entropy(model(x), y), model) for x, y in zip(inputs, labels, strict=True)])
    batches = [own[torch.combinations(torch.arange(len(own)))].mean(1) / len(sizes) for own in each.split(sizes)]
    mean, covariance = sum(b.mean(0) for b in batches), sum(b.T.cov(correction=0) for b in batches)

    def gradient(step):
        closure = closure_of(model, inputs.split(sizes), lambda logits: cross_entropy(logits, labels), batch_size=2)
        return Sde().gradient(closure, context_for(2, step))

    found = torch.stack([gradient(step) for step in range(3000)])
    assert ((found.mean(0) - mean).abs() < 4 * (covariance.diag() / 3000).sqrt()).all()
    assert (found.T.cov() - covariance).norm() < 0.07 * covariance.norm()


def test_sde_takes_every_labeled_image_or_says_why_it_cannot(refusal, tmp_path, monkeypatch):
    _, (batch,) = make_step(*tiny("domaingen", "sde"))
    assert [len(view) for view in batch.labeled] == [20] * 5
    arguments = *tiny("ssl", "sde", "data.labels=21"), "--out", tmp_path / "run"
    assert "21 do not divide among 2 processes" in refusal("sweep", *arguments, "--nproc", 2)
    monkeypatch.setattr("lowland.run.stages.settle.MOST_IN_A_STEP", 20)
    assert "Keep at most 20" in refusal("train", *arguments)
