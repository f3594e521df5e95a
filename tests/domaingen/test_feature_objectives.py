"""The parts that read features, or have a module of their own, each against its formula."""

import math
from copy import deepcopy

import pytest
import scipy.optimize
import scipy.stats
import timm
import torch
from torch.nn.functional import cross_entropy, mse_loss, softplus

from lowland.domaingen.objectives import selfreg
from lowland.domaingen.objectives.eqrm import smoothed_quantile
from lowland.domaingen.objectives.miro import usual_layers
from tests.domaingen.test_objectives import follow, losses
from tests.helpers import PLAIN, flat_gradient, gradients_of, make_step, record_calls, same_steps, tiny

ADAPT = "data.adapt=true", "data.labels=null"


def start(method, *overrides, count=1):
    step, batches = make_step(*tiny("domaingen", method, PLAIN, *overrides), count=count)
    module = step.modules[method].network.model if step.modules else None
    return step, step.network.model, module, batches


def domain_loss(name, module, features, classes, domains):
    if name == "dann":
        return cross_entropy(module(features), domains)
    each = cross_entropy(
        module["discriminator"](features + classes @ module["embedding"].weight), domains, reduction="none"
    )
    return sum((classes[:, k] @ each) / (10 * classes[:, k].sum()) for k in range(10) if classes[:, k].any())


@pytest.mark.parametrize("name", ["dann", "cdann"])
@pytest.mark.parametrize("adapts", [False, True])
def test_the_discriminator_descends_the_domain_loss_and_the_features_climb_it(name, adapts):
    step, model, module, (batch,) = start(name, f"{name}.weight=3", *ADAPT * adapts)
    images, labels = torch.cat(batch.labeled), torch.eye(10)[batch.labels]
    if adapts:
        (target,) = batch.weak
        source = domain_loss(name, module, model[:-1](images), labels, torch.zeros(20, dtype=torch.long))
        guesses, ones = model(target).softmax(1).detach(), torch.ones(len(target), dtype=torch.long)
        domain = (source + domain_loss(name, module, model[:-1](target), guesses, ones)) / 2
    else:
        domain = domain_loss(name, module, model[:-1](images), labels, torch.arange(5).repeat_interleave(4))
    weight, found = 3 * (2 / (1 + math.exp(-10 * 0.25)) - 1 if adapts else 1), gradients_of(step, batch, 1)
    own = torch.autograd.grad(domain, list(module.parameters()), retain_graph=True)
    torch.testing.assert_close(found.modules[name], torch.cat([piece.flatten() for piece in own]))
    torch.testing.assert_close(
        found.model, flat_gradient(cross_entropy(model(images), labels) - weight * domain, model)
    )


def test_miro_starts_with_a_constant_and_then_follows_its_formula():
    step, model, module, batches = start("miro", "miro.layers=['0', '1', '2', '3']", "optimizer.lr=0.01", count=3)
    first = deepcopy(model)
    for index, batch in enumerate(batches):
        images, term = torch.cat(batch.labeled), 0
        for depth, raw in enumerate(module.raw, 1):
            variance = softplus(raw) + 1e-5
            term += (
                (model[:depth](images) - first[:depth](images).detach()) ** 2 / variance + variance.log()
            ).mean() / 2
        plain, found = cross_entropy(model(images), batch.labels), gradients_of(step, batch, index)
        torch.testing.assert_close(found.loss, plain + 0.1 * term)
        if not index:
            assert term.item() == pytest.approx(2 * math.log(0.1))
        torch.testing.assert_close(found.model, flat_gradient(plain + 0.1 * term * bool(index), model))
        before = module.raw[0].clone()
        step.update(found, step.optimizer.scheduled_lr(index))
        if not index:  # Adam's first step is as long as its rate
            torch.testing.assert_close(before - module.raw[0], torch.full_like(before, 0.1))


def test_miro_reads_the_papers_five_layers():
    with torch.device("meta"):
        resnet, vit = timm.create_model("resnet18"), timm.create_model("vit_tiny_patch16_224")
    assert usual_layers(resnet) == ["act1", "layer1", "layer2", "layer3", "layer4"]
    assert usual_layers(vit) == ["patch_embed", "blocks.2", "blocks.5", "blocks.8", "blocks.11"]


def test_fishr_against_the_gradients_of_each_image():
    means = [0] * 5

    def expected(index, model, domains):
        running = []
        for place, (images, labels) in enumerate(domains):
            each = cross_entropy(model(images), labels, reduction="none")
            gradients = [torch.autograd.grad(one, list(model[-1].parameters()), create_graph=True) for one in each]
            variance = torch.stack([torch.cat([w.flatten(), b]) for w, b in gradients]).var(0, correction=0)
            running.append(0.9 * means[place] + 0.1 * variance)
            means[place] = running[-1].detach()
        penalty = sum(mse_loss(one, sum(running) / 5) for one in running) / 5 / 0.1**2
        return losses(model, domains).mean() + 1000 * penalty * (index >= 2)

    follow("fishr", expected, "fishr.momentum=0.9", "fishr.weight=1000")


def test_fishr_is_zero_for_identical_domains_and_restarts_the_optimizer_once():
    step, _, _, batches = start("fishr", count=4)
    for index, batch in enumerate(batches):
        copies = batch._replace(labeled=[batch.labeled[0].clone() for _ in range(5)], labels=batch.labels[:4].repeat(5))
        assert gradients_of(step, copies, index).restarts_optimizer == (index == 2)
    assert step.meter.read()["loss/penalty"] == pytest.approx(0, abs=1e-9)


def test_rsc():
    def expected(index, model, domains):
        features = model[:-1](torch.cat([images for images, _ in domains]))
        rows, classes = torch.arange(20), torch.cat([labels for _, labels in domains]).argmax(1)
        (slopes,) = torch.autograd.grad(model[-1](features)[rows, classes].sum(), features)
        masks = slopes < slopes.sort(descending=True).values[:, [64 // 3 - 1]]
        fall = (model[-1](features).softmax(1) - model[-1](features * masks).softmax(1))[rows, classes]
        masks[fall.argsort(descending=True)[20 // 3 :]] = True
        return cross_entropy(model[-1](features * masks), classes)

    follow("rsc", expected)


def test_selfreg(monkeypatch):
    shuffles = record_calls(monkeypatch, selfreg, "shuffled_within")
    step, model, module, (batch,) = start("selfreg")
    found, share = gradients_of(step, batch), step.schedule(0).contexts["selfreg"].scalars["share"]
    (_, j), (_, k) = shuffles
    for order in (j, k):
        assert sorted(order.tolist()) == list(range(20)) != order.tolist()
        assert torch.equal(batch.labels[order], batch.labels)
    z = model[:-1](torch.cat(batch.labeled))
    o, h = model[-1](z), module(z)
    plain = mse_loss(o, o[j]) + 0.3 * mse_loss(z, h[j])
    blended = mse_loss(o, share * o[j] + (1 - share) * o[k]) + 0.3 * mse_loss(z, share * h[j] + (1 - share) * h[k])
    loss = cross_entropy(o, batch.labels)
    loss = loss + min(loss.item(), 1) * (share * plain + (1 - share) * blended)
    torch.testing.assert_close((found.loss, found.model), (loss, flat_gradient(loss, model)))


def test_selfreg_adds_nothing_with_one_image_of_each_class_and_no_projector(monkeypatch):
    step, model, module, (batch,) = start("selfreg", "batch_size=2")
    monkeypatch.setattr(module, "forward", lambda features: features)
    batch = batch._replace(labels=torch.arange(10))
    plain = cross_entropy(model(torch.cat(batch.labeled)), batch.labels)
    torch.testing.assert_close(gradients_of(step, batch).model, flat_gradient(plain, model))


def quantile(risks, alpha):
    bandwidth = 1.06 * risks.std().item() * len(risks) ** -0.2
    return scipy.optimize.brentq(
        lambda q: scipy.stats.norm.cdf(q, risks, bandwidth).mean() - alpha, -50, 50, xtol=1e-13
    )


@pytest.mark.parametrize(("domains", "alpha"), [(2, 0.9), (3, 0.75), (6, 0.99)])
def test_eqrms_quantile_against_a_solver_and_finite_differences(domains, alpha):
    risks = torch.rand(domains, dtype=torch.float64, generator=torch.Generator().manual_seed(domains))
    slopes = [
        (quantile(risks + d, alpha) - quantile(risks - d, alpha)) / 2e-6 for d in 1e-6 * torch.eye(domains).double()
    ]
    found = smoothed_quantile(own := risks.clone().requires_grad_(), alpha)
    assert found.item() == pytest.approx(quantile(risks, alpha), abs=1e-6)
    assert torch.autograd.grad(found, own)[0].tolist() == pytest.approx(slopes, abs=1e-4)


def test_eqrm_takes_over_with_a_fresh_optimizer_at_a_lower_rate():
    def expected(index, model, domains):
        return smoothed_quantile(losses(model, domains), 0.75) if index >= 2 else losses(model, domains).mean()

    follow("eqrm", expected)
    step, _, _, (batch,) = start("eqrm", "optimizer.schedule=constant", "optimizer.warmup=0", "optimizer.lr=0.01")
    assert [gradients_of(step, batch, index).restarts_optimizer for index in range(4)] == [False, False, True, False]
    assert [step.schedule(index).lr.item() for index in range(4)] == pytest.approx([0.01, 0.01, 0.005, 0.005])


@pytest.mark.parametrize(
    "special",
    [
        "dann dann.weight=0",
        "cdann cdann.weight=0",
        "rsc rsc.feature_share=0",
        "rsc rsc.batch_share=0",
        "eqrm eqrm.alpha=0.5 eqrm.from_step=0 eqrm.lr_factor=1",
    ],
)
def test_a_part_reduces_to_erm(special):
    two_domains = PLAIN, "data.test_domain=[30,45,60,75]"
    same_steps(tiny("domaingen", *special.split(), *two_domains), tiny("domaingen", "erm", *two_domains))
