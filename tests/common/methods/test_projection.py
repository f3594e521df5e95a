import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from torch.fx.experimental.proxy_tensor import make_fx

import lowland


def solved(probabilities, label, alpha):
    """A general solver on the problem's Lagrange dual, with one multiplier for each constraint q_c ≥ α q_k."""
    count = len(probabilities)
    constraints = np.delete(np.eye(count)[label] / alpha - np.eye(count), label, axis=0)

    def dual(multipliers):
        logits = np.log(probabilities) + multipliers @ constraints
        return logsumexp(logits), constraints @ softmax(logits)

    options = {"ftol": 0, "gtol": 1e-13, "maxiter": 20_000, "maxfun": 50_000, "maxcor": 30}
    found = minimize(
        dual, np.zeros(count - 1), jac=True, method="L-BFGS-B", bounds=[(0, None)] * (count - 1), options=options
    )
    return softmax(np.log(probabilities) + found.x @ constraints)


def awkward_rows(classes, random):
    spread, peaked, tied = (softmax(scale * random.normal(size=classes)) for scale in (1, 8, 0))
    pairs = softmax(random.integers(0, 3, classes).astype(float))
    rare_rival, rare_truth = spread.copy(), spread.copy()
    rare_rival[-1], rare_truth[0] = 1e-30, 1e-12
    rows = np.stack([spread, peaked, tied, pairs, rare_rival, rare_truth])
    return rows / rows.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("given", "alpha", "expected"),
    [
        ([0.2, 0.5, 0.25, 0.05], 2, [0.46883262, 0.23441631, 0.23441631, 0.06233476]),
        ([0.4, 0.35, 0.2, 0.05], 3, [0.56763425, 0.18921142, 0.18921142, 0.05394292]),
        ([0.8, 0.1, 0.06, 0.04], 3, [0.8, 0.1, 0.06, 0.04]),
    ],
)
def test_known_values(given, alpha, expected):
    found = lowland.project_labels(torch.tensor([given], dtype=torch.float64), torch.tensor([0]), alpha)
    assert found[0].tolist() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("classes", [2, 7, 65, 345])
@pytest.mark.parametrize("alpha", [1, 3.16, 10, 100, 1000])
def test_it_matches_a_numerical_solver(classes, alpha):
    random = np.random.default_rng(classes)
    labels = random.integers(0, classes, 6)
    rows = np.stack([np.roll(row, label) for row, label in zip(awkward_rows(classes, random), labels, strict=True)])
    expected = np.stack([solved(row, label, alpha) for row, label in zip(rows, labels, strict=True)])
    for dtype, tolerance in ((torch.float64, 2e-6), (torch.float32, 2e-5)):
        found = lowland.project_labels(torch.tensor(rows, dtype=dtype), torch.tensor(labels), alpha)
        np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize("classes", [2, 7, 345])
def test_by_default_the_true_class_gets_ten_elevenths_of_a_uniform_label(classes):
    logits, labels = torch.zeros(1, classes).double().requires_grad_(), torch.tensor([0])
    assert lowland.project_labels(logits.softmax(1), labels)[0, 0].item() == pytest.approx(10 / 11)
    (gradient,) = torch.autograd.grad(lowland.projection_cross_entropy(logits, labels), logits)
    assert gradient[0, 0].item() == pytest.approx(1 / classes - 10 / 11)


@pytest.mark.parametrize("seed", range(5))
def test_the_result_is_feasible_and_a_fixed_point_even_with_exact_zeros(seed):
    torch.manual_seed(seed)
    given, labels = (60 * torch.randn(50, 9)).softmax(1), torch.randint(9, (50,))
    assert (given == 0).any()
    found = lowland.project_labels(given, labels, alpha=20)
    torch.testing.assert_close(found.sum(1), torch.ones(50))
    assert (found.gather(1, labels[:, None]) * 1.0001 >= 20 * found.scatter(1, labels[:, None], 0)).all()
    torch.testing.assert_close(lowland.project_labels(found, labels, alpha=20), found)


def test_the_number_of_operations_does_not_grow_with_the_batch():
    def operations(rows):
        given, labels = torch.rand(rows, 5), torch.zeros(rows, dtype=torch.long)
        return len(make_fx(lambda p: lowland.project_labels(p, labels))(given).graph.nodes)

    assert operations(2) == operations(200)


def test_cross_entropy_holds_its_target_constant():
    logits, labels = torch.randn(6, 4, requires_grad=True), torch.randint(4, (6,))
    target = lowland.project_labels(logits.softmax(1), labels, alpha=5)
    loss = lowland.projection_cross_entropy(logits, labels, alpha=5)
    torch.testing.assert_close(loss, -(target * logits.log_softmax(1)).sum(1).mean())
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], (logits.softmax(1) - target) / 6)


@pytest.mark.parametrize(
    ("labels", "alpha", "cause"), [([0, 1], 0.5, "alpha"), ([0], 2, "shape"), ([0.0, 1.0], 2, "indices")]
)
def test_bad_arguments_are_named(labels, alpha, cause):
    with pytest.raises(ValueError, match=cause):
        lowland.project_labels(torch.rand(2, 3), torch.tensor(labels), alpha)
