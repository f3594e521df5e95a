"""Each objective's loss and gradient against its formula, written out on the model itself."""

from itertools import combinations

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

from lowland.common.engine.network import ForwardOptions
from lowland.domaingen.objectives.mixup import Mixup
from lowland.models.layers import FEATURES
from lowland.run.recipes import load_recipe
from lowland.utils.messages import InputError
from tests.helpers import PLAIN, flat_gradient, gradients_of, make_step, record_calls, tiny


def headless_net(num_classes, in_chans):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, num_classes), torch.nn.Tanh())


def follow(method, expected, *overrides, smoothing=0.0):
    """`expected` gets the step's number, the model, and each domain's images and labels."""
    step, batches = make_step(*tiny("domaingen", method, PLAIN, f"label_smoothing={smoothing}", *overrides), count=4)
    model = step.network.model
    for index, batch in enumerate(batches):
        labels = (1 - smoothing) * one_hot(batch.labels, 10) + smoothing / 10
        loss = expected(index, model, list(zip(batch.labeled, labels.chunk(5), strict=True)))
        found = gradients_of(step, batch, index)
        torch.testing.assert_close(found.loss, loss)
        torch.testing.assert_close(found.model, flat_gradient(loss, model), atol=1e-5, rtol=1e-4)
        step.update(found, step.optimizer.scheduled_lr(index))


def losses(model, domains):
    return torch.stack([cross_entropy(model(images), labels) for images, labels in domains])


def coral(x, y):
    return (x.mean(0) - y.mean(0)).square().mean() + (x.T.cov() - y.T.cov()).square().mean()


def mmd(x, y):
    def kernel(first, second):
        squares = torch.stack([(a - b).square().sum() for a in first for b in second])
        return sum((-precision * squares).exp().mean() for precision in (0.001, 0.01, 0.1, 1, 10, 100, 1000))

    return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


@pytest.mark.parametrize("distance", [coral, mmd])
def test_feature_matching(distance):
    def expected(index, model, domains):
        pairs = combinations([model[:-1](images) for images, _ in domains], 2)
        return losses(model, domains).mean() + 3 * sum(distance(*pair) for pair in pairs) / 10

    follow(distance.__name__, expected, f"{distance.__name__}.weight=3")


def test_groupdro():
    weights = torch.ones(5)

    def expected(index, model, domains):
        weights.mul_((2 * losses(model, domains).detach()).exp()).div_(weights.sum())
        return weights.clone() @ losses(model, domains)

    follow("groupdro", expected, "groupdro.eta=2")


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_irm(smoothing):
    def expected(index, model, domains):
        def slope(images, labels):
            scale = torch.ones((), requires_grad=True)
            return torch.autograd.grad(cross_entropy(scale * model(images), labels), scale, create_graph=True)[0]

        penalty = sum(slope(x[::2], y[::2]) * slope(x[1::2], y[1::2]) for x, y in domains) / 5
        return losses(model, domains).mean() + (3 if index >= 2 else 1) * penalty

    follow("irm", expected, smoothing=smoothing)


def test_vrex():
    def expected(index, model, domains):
        each = losses(model, domains)
        return each.mean() + (10 if index >= 2 else 1) * (each - each.mean()).square().mean()

    follow("vrex", expected, "vrex.weight=10")


def test_label_smoothing():
    follow("erm", lambda index, model, domains: losses(model, domains).mean(), smoothing=0.1)


def test_adam_starts_afresh_when_the_penalty_jumps():
    step, batches = make_step(*tiny("domaingen", "vrex"), count=4)
    counts = []
    for index, batch in enumerate(batches):
        step(batch, index)
        counts.append(step.optimizer.state_dict()["optimizer"]["state"][0]["step"].item())
    assert counts == [1, 2, 1, 2]


@pytest.mark.parametrize("soft", [False, True])
def test_mixup_blends_images_and_labels_alike_in_proportions_from_beta(soft, monkeypatch):
    calls = record_calls(monkeypatch, Mixup, "goal")
    step, (batch,) = make_step(*tiny("domaingen", "mixup", PLAIN, "mixup.alpha=0.2"))
    targets = torch.rand(20, 10).softmax(1) if soft else one_hot(batch.labels, 10).float()
    batch = batch._replace(
        labeled=[torch.randn_like(view) for view in batch.labeled], labels=targets if soft else batch.labels
    )
    sources, largest = torch.stack(batch.labeled).flatten(1), []
    for index in range(200):
        loss, goal = gradients_of(step, batch, index).loss, calls[-1][1]
        shares = torch.stack(goal.views).flatten(1) @ sources.pinverse()
        torch.testing.assert_close(shares.sum(1), torch.ones(5))
        torch.testing.assert_close(shares.sum(0), torch.ones(5))  # each domain weighs the same
        assert ((shares > 1e-5).sum(1) <= 2).all()
        blended = (shares @ targets.view(5, -1)).view(20, 10)
        torch.testing.assert_close(loss, cross_entropy(step.network.model(torch.cat(goal.views)), blended))
        largest += shares.amax(1).tolist()
    assert np.mean((np.array(largest) - 0.5) ** 2) == pytest.approx(1 / (4 * (2 * 0.2 + 1)), rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("method=coral batch_size=1", "batch_size of at least 2"), ("method=vrex+sft", "Set sft.train_on=all")],
)
def test_a_combination_with_no_meaning_is_refused_before_any_data_is_read(overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe("domaingen/pacs", *overrides.split()).require_no_objection()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=tests.domaingen.test_objectives:headless_net", "whose last step is an nn.Linear"),
        ("data.test_domain=[0,15,30,45,60]", "compares two source domains"),
    ],
)
def test_features_need_a_head_and_two_domains(override, message, refusal, tmp_path):
    assert message in refusal("train", *tiny("domaingen", "mmd", override), "--out", tmp_path / "run")


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_the_features_of_a_timm_model_are_what_its_head_takes_in(name):
    step, (batch,) = make_step(*tiny("domaingen", "coral", f"model.name={name}", "data.image_size=32"))
    model, images = step.network.model.eval(), batch.labeled[0]
    expected = [model(images), model.forward_head(model.forward_features(images), pre_logits=True)]
    torch.testing.assert_close(step.network.run(images, None, False, ForwardOptions(layers=(FEATURES,))), expected)
