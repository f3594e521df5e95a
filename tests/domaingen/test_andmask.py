"""AND-mask, and with it each domain's gradient for one pass of the images."""

from copy import deepcopy

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import PLAIN, gradients_of, make_step, tiny

THREE_SOURCES = "data.test_domain=[45,60,75]", PLAIN, "precision=fp32"


def masked_gradient(model, batch, agreement):
    labels, weights, masked = batch.labels.chunk(3), list(model.parameters()), []
    losses = [cross_entropy(model(images), own) for images, own in zip(batch.labeled, labels, strict=True)]
    for gradients in map(torch.stack, zip(*(torch.autograd.grad(loss, weights) for loss in losses), strict=True)):
        mask = (gradients.sign().mean(0).abs() >= agreement).float()
        masked.append(mask * gradients.mean(0) / (mask.mean() + 1e-10))
    return masked


@pytest.mark.parametrize(("method", "agreement"), [("andmask", 1), ("andmask", 0.3), ("andmask+sam", 1)])
def test_the_gradient_is_the_papers(method, agreement):
    step, (batch,) = make_step(*tiny("domaingen", method, *THREE_SOURCES, f"andmask.agreement={agreement}"))
    model, network = deepcopy(step.network.model), step.network
    expected = masked_gradient(model, batch, agreement)
    if rule := step.method.rule:
        for weight, uphill in zip(model.parameters(), expected, strict=True):
            weight.data += rule.rho * uphill / network.flatten(expected).norm()
        expected = masked_gradient(model, batch, agreement)
    found = gradients_of(step, batch).model
    torch.testing.assert_close(found, network.flatten(expected))
    assert ((found == 0).float().mean() > 0.3) == (agreement == 1)


def test_with_no_mask_it_gives_an_auxiliary_losses_gradient_too_for_the_same_arithmetic():
    found, flops = [], []
    for keys in (["coral"], ["andmask+coral", "andmask.agreement=0"]):
        step, (batch,) = make_step(*tiny("domaingen", *keys, *THREE_SOURCES))
        with FlopCounterMode(display=False) as counter:
            found.append(gradients_of(step, batch).model)
        flops.append(counter.get_total_flops())
    torch.testing.assert_close(*found)
    assert flops[0] == flops[1]


def test_with_no_mask_it_is_erm_under_live_batchnorm_too():
    found = []
    for keys in (["erm"], ["andmask", "andmask.agreement=0"]):
        step, (batch,) = make_step(*tiny("domaingen", *keys, *THREE_SOURCES, "model.name=cnn-2"))
        found.append((gradients_of(step, batch).model, list(step.network.model.buffers())))
    torch.testing.assert_close(*found)
