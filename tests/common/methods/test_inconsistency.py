import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev

import lowland
from lowland.common.engine.network import Network, norm, unit
from lowland.common.engine.passes import Pass
from lowland.common.methods.iam import Iam
from lowland.common.methods.inconsistency import PerturbationSearch
from tests.helpers import flat_gradient, noisy_net, same_bits, snapshot


def small_problem(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double(), 2 * torch.randn(12, 4).double()


def log_probabilities(model, images, theta):
    named = dict(model.named_parameters())
    pieces = theta.split([weight.numel() for weight in named.values()])
    weights = {name: piece.view_as(named[name]) for name, piece in zip(named, pieces, strict=True)}
    return functional_call(model, weights, images).log_softmax(1)


def dense_fisher(model, images, theta):
    scores = jacrev(lambda at: log_probabilities(model, images, at))(theta)
    return torch.einsum("nc,nci,ncj->ij", log_probabilities(model, images, theta).exp(), scores, scores) / len(images)


@pytest.mark.parametrize("seed", range(3))
def test_s_and_its_gradient_converge_to_those_of_the_fisher_eigenvalue(seed):
    model, images = small_problem(seed)
    rho = 1e-4
    theta = nn.utils.parameters_to_vector(model.parameters()).detach().requires_grad_()
    expected = rho**2 / 2 * torch.linalg.eigvalsh(dense_fisher(model, images, theta))[-1]
    (expected_gradient,) = torch.autograd.grad(expected, theta)

    found = lowland.local_inconsistency(model, images, rho=rho, steps=300)
    assert found.item() == pytest.approx(expected.item(), rel=1e-3)
    assert (flat_gradient(found, model) - expected_gradient).norm() < 2e-3 * expected_gradient.norm()


def test_the_gradient_flows_through_both_sides_at_a_constant_offset():
    model, images = small_problem(0)
    search = PerturbationSearch(Iam(rho=0.3), Pass(Network(model), [images], seed=0), seed=1)
    gradient, delta = flat_gradient(search.inconsistency(), model), search.perturbation
    assert delta.norm().item() == pytest.approx(0.3)

    def kl(theta):
        log_p, log_q = log_probabilities(model, images, theta), log_probabilities(model, images, theta + delta)
        return nn.functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean")

    theta = nn.utils.parameters_to_vector(model.parameters()).detach()
    differences = [(kl(theta + nudge) - kl(theta - nudge)) / 2e-6 for nudge in 1e-6 * torch.eye(len(theta)).double()]
    torch.testing.assert_close(gradient, torch.stack(differences), atol=1e-8, rtol=1e-5)


@pytest.mark.parametrize("training", [True, False])
def test_it_has_no_side_effects(training):
    model, images = noisy_net(3, 1).train(training), torch.randn(8, 1, 8, 8)
    before = snapshot(model)
    assert lowland.local_inconsistency(model, images) > 0
    assert lowland.local_inconsistency(model, images, rho=0) == 0
    assert same_bits(before, snapshot(model))
    assert all(weight.grad is None for weight in model.parameters())
    assert all(module.training == training for module in model.modules())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_gives_the_same_number_without_gradients(mode):
    model, images = small_problem(0)
    torch.manual_seed(0)
    expected = lowland.local_inconsistency(model, images)
    torch.manual_seed(0)
    with mode():
        found = lowland.local_inconsistency(model, images * 1)
    assert not found.requires_grad
    assert found == expected


def test_it_works_under_the_callers_autocast_with_frozen_and_unused_weights():
    model = noisy_net(3, 1)
    model[0].requires_grad_(False)
    model.register_parameter("unused", nn.Parameter(torch.ones(2)))
    with torch.autocast("cpu", torch.bfloat16):
        inconsistency = lowland.local_inconsistency(model, torch.randn(8, 1, 8, 8))
    inconsistency.backward()
    assert inconsistency.dtype == torch.float32
    assert model[-1].weight.grad.any()
    assert model[0].weight.grad is None


def test_a_norm_is_exact_over_millions_of_weights():
    vector = torch.full((20_000_000,), 0.1)
    assert norm(vector).item() == pytest.approx(vector.double().norm().item(), rel=1e-6)
    assert not unit(torch.zeros(3)).any()
