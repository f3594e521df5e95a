"""Each measure against dense float64 matrices of a small model."""

import math
from copy import deepcopy
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.distributions import MultivariateNormal, kl_divergence
from torch.func import functional_call
from torch.nn.functional import cross_entropy

import lowland
from lowland.common.methods.inconsistency import PerturbationSettings
from lowland.curvature import measures
from lowland.curvature.landscape import Landscape, losses_over, random_plane
from lowland.curvature.measures import RANK, Measures
from lowland.curvature.operators import Curvature, gradient_variance
from lowland.models.scoring import EvalLoader
from lowland.run.stages.train import trial_step
from lowland.run.track_curvature import CurvatureMonitor
from tests.helpers import (
    CPU,
    fail_before,
    log_of,
    make_experiment,
    same_bits,
    tiny,
    weights_of,
)


def densely(landscape):
    """The landscape's weights are in the order of `parameters()` as long as none is channels-last."""
    model, images, labels = deepcopy(landscape.model).double(), landscape.images.double(), landscape.labels
    names, shapes = zip(*((name, weight.shape) for name, weight in model.named_parameters()), strict=True)
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])

    def logits(flat):
        pieces = flat.split([shape.numel() for shape in shapes])
        return functional_call(model, dict(zip(names, map(torch.reshape, pieces, shapes), strict=True)), images)

    def loss(flat):
        return cross_entropy(logits(flat), labels)

    scores, p = jacobian(lambda flat: logits(flat).log_softmax(1), weights), logits(weights).softmax(1)
    gradients = -scores[range(len(labels)), labels]
    return SimpleNamespace(
        weights=weights,
        loss=loss,
        gradient=gradients.mean(0),
        hessian=hessian(loss, weights),
        fisher=torch.einsum("nc,nci,ncj->ij", p, scores, scores) / len(labels),
        noise=gradients.T.cov(correction=0),
    )


@pytest.fixture(scope="module")
def landscape():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).double()
    images = 3 * torch.randn(11, 2, 3, 3).double()
    model(images)
    found = Landscape(model.eval(), images, torch.randint(3, (11,)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lowland.curvature.landscape.VALUES_AT_ONCE", 100)
        assert len(found.chunks) == 2
    return found


@pytest.fixture(scope="module")
def dense(landscape):
    return densely(landscape)


def test_the_exact_measures(landscape, dense):
    g, measures = dense.gradient, Measures(landscape, probes=2)
    is_bias = torch.tensor(["bias" in name for name, each in landscape.network.weights.items() for _ in each.flatten()])
    t = (dense.weights.abs() + 0.01).masked_fill(is_bias, 1)
    values, vectors = (each[..., -RANK:] for each in torch.linalg.eigh(dense.fisher))
    posterior = MultivariateNormal(dense.weights @ vectors, precision_matrix=values.diag())
    expected = {
        "hessian_top": torch.linalg.eigvalsh(dense.hessian)[-1],
        "fisher_top": values[-1],
        "sam_sharpness": dense.loss(dense.weights + 0.05 * g / g.norm()) - dense.loss(dense.weights),
        "adaptive_sharpness": dense.loss(dense.weights + 0.5 * t**2 * g / (t * g).norm()) - dense.loss(dense.weights),
        "noise_trace": dense.noise.trace(),
        "pac_bayes_kl": kl_divergence(posterior, MultivariateNormal(0 * values, torch.eye(RANK).double())),
    }
    for name, value in expected.items():
        assert getattr(measures, name)() == (pytest.approx(value.item(), rel=2e-3), None), name
    torch.testing.assert_close(gradient_variance(landscape), dense.noise.diag())


def sampled_measures(dense):
    return {
        "hessian_trace": dense.hessian.trace(),
        "fisher_trace": dense.fisher.trace(),
        "riemannian_sharpness": (dense.hessian.diag() / (dense.fisher.diag() + 1e-6)).sum(),
        "noise_alignment": torch.cosine_similarity(dense.noise.diag(), dense.fisher.diag(), dim=0),
    }


def test_the_sampled_measures_are_exact_when_their_signs_are_orthogonal(landscape, dense, monkeypatch):
    signs = torch.tensor(hadamard(64)).double()
    probes = cycle(signs[:, : len(dense.weights)])
    monkeypatch.setattr("lowland.curvature.measures.signs", lambda *_: next(probes))
    monkeypatch.setattr("lowland.curvature.operators.signs", lambda *_: signs[:16, :3])
    measures = Measures(landscape, probes=64)
    for name, value in sampled_measures(dense).items():
        assert getattr(measures, name)().value == pytest.approx(value.item()), name


def test_with_random_signs_they_are_within_their_error_bars(landscape, dense):
    measures = Measures(landscape, probes=32)
    for name, value in sampled_measures(dense).items():
        found = getattr(measures, name)()
        assert abs(found.value - value) < 3 * found.stderr < value, name


def test_the_inconsistency_is_near_the_top_fisher_eigenvalues(landscape, dense, monkeypatch):
    search = PerturbationSettings(steps=40, rho=0.001)
    monkeypatch.setattr("lowland.curvature.measures.SEARCH", search)
    expected = 0.001**2 / 2 * torch.linalg.eigvalsh(dense.fisher)[-1].item()
    assert Measures(landscape, probes=2).local_inconsistency().value == pytest.approx(expected, rel=1e-2)


def test_the_layout_of_the_weights_changes_no_product(landscape, dense):
    model = deepcopy(landscape.model).to(memory_format=torch.channels_last)
    other = Landscape(model, landscape.images, landscape.labels)
    assert not torch.equal(other.weights, landscape.weights)
    found = other.weights @ (Curvature(other, "hessian") @ other.gradient)
    torch.testing.assert_close(found, dense.weights @ dense.hessian @ dense.gradient)


def test_rescaling_two_layers_changes_the_trace_but_not_the_riemannian_sharpness():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 3)).double()
    images, labels, found = torch.randn(20, 3).double(), torch.randint(3, (20,)), []
    for _ in range(2):
        measures = Measures(Landscape(model, images, labels), probes=8, damping=1e-30)
        found.append((measures.hessian_trace().value, measures.riemannian_sharpness().value))
        for weight, factor in ((model[0].weight, 10), (model[0].bias, 10), (model[2].weight, 0.1)):
            weight.data *= factor
    assert found[1][0] > 10 * found[0][0]
    assert found[1][1] == pytest.approx(found[0][1])


def test_a_surface_is_the_loss_over_its_plane(landscape, dense):
    plane, ticks = random_plane(landscape.network), torch.tensor([-0.5, 0.25])
    (found,) = losses_over(landscape, plane, ticks, [landscape.labels])
    assert found[0, 1] == pytest.approx(dense.loss(dense.weights + 0.25 * plane[0] - 0.5 * plane[1]).item())
    filters = landscape.network.unflatten(plane[0])[0], landscape.model[0].weight
    torch.testing.assert_close(*(each.flatten(1).norm(dim=1) for each in filters))


@pytest.mark.parametrize(("z", "expected"), [(100, 0.5), (1, 0.12958521), (1e4, 0.96414965), (0, 0), (math.inf, 1)])
def test_the_variational_factor_has_its_check_values(z, expected):
    assert measures.variational_factor(z, 0.1) == pytest.approx(expected, abs=1e-8)


def test_the_threshold_is_the_root_of_its_cubic():
    for rate, slope, variance in 10 ** np.random.default_rng(0).uniform(-3, 1, (50, 3)):
        root = measures.stability_threshold(rate, slope, variance)
        assert root + root**3 * variance / slope**2 == pytest.approx(2 / rate)


def test_a_steps_information_is_a_log_determinant_below_its_isotropic_form():
    torch.manual_seed(0)
    held_out, trained = torch.rand(2, 6).double()
    noise = (50 - 5) / (5 * 49) * trained.diag()
    found = measures.step_information(held_out, trained, labeled=50, batch_size=5)
    assert found == pytest.approx((held_out.diag() @ noise.inverse() / 5).logdet().item())
    assert found < 6 * (held_out.mean() / 5).log() - noise.logdet()
    assert measures.step_information(0 * held_out, 0 * trained, 50, 5) == 0
    assert [measures.information_bound(total, 50) for total in (-3, 800)] == [0, pytest.approx(2)]


def linear_net(num_classes, in_chans):
    return nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(4, num_classes))


@pytest.mark.parametrize(("rule", "adam"), [("erm", True), ("vgd", False), ("vgd", True), ("ivon", False)])
def test_tracking_logs_the_dense_eigenvalue_threshold_and_bound(rule, adam):
    optimizer = "optimizer.name=adam" if adam else "optimizer.momentum=0", "optimizer.schedule=constant"
    experiment = make_experiment(*tiny("ssl", rule, "model.name=tests.curvature.test_curvature:linear_net", *optimizer))
    step, batches = trial_step(experiment, CPU)
    for index, batch in enumerate(batches.load(range(2), CPU, 0)):
        step(batch, index)
    views = EvalLoader(experiment.table.images, batches.preprocessing)
    monitor = CurvatureMonitor(experiment, views, step.optimizer, step.counts, step.memory_of("rule"))
    found = monitor.measure(2)
    trained, held_out = (
        densely(monitor._landscape(step.network.model, rows))
        for rows in (experiment.split.labeled, experiment.split.test)
    )

    preconditioner = step.optimizer.stability(1).preconditioner
    scale = torch.ones(50).double() if preconditioner is None else preconditioner.double().rsqrt()
    values, vectors = torch.linalg.eigh(scale[:, None] * trained.hessian * scale)
    assert found["curvature/top_eigenvalue"] == pytest.approx(values[-1].item(), rel=1e-2)
    # In the coordinates θ / scale, where the optimizer is plain descent.
    variance = 1 / (1000 * step.memory_of("rule")["precision"]) if rule == "ivon" else 0.003**2
    top, rate = vectors[:, -1], 0.05 / 19 if adam else 0.05
    z = (top @ (scale * trained.gradient)) ** 2 / (top @ (variance / scale**2).diag() @ top)
    expected = 2 / rate * (1 if rule == "erm" else measures.variational_factor(z.item(), rate))
    assert found["curvature/threshold"] == pytest.approx(expected, rel=0.1)
    information = 2 * (held_out.noise.diag() / (16 / 19 * trained.noise.diag())).log().sum().item()
    assert found["curvature/trajectory_bound"] == pytest.approx(math.sqrt(0.25 / 20 * max(information, 0)), rel=1e-3)


def test_tracking_changes_no_bit_and_resumes(tmp_path, monkeypatch):
    arguments = tiny("ssl", "fixmatch+vgd")
    lowland.train(*arguments, out=tmp_path / "plain")
    lowland.train(*arguments, "track_curvature=true", out=tmp_path / "tracked")
    assert same_bits(weights_of(tmp_path / "plain"), weights_of(tmp_path / "tracked"))
    tracked = log_of(tmp_path / "tracked")
    assert [{key: line[key] for key in line if "curvature" not in key} for line in tracked] == log_of(
        tmp_path / "plain"
    )
    assert sum("curvature" in key for key in tracked[-1]) == 3
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*arguments, "track_curvature=true", out=tmp_path / "broken")
    lowland.train(*arguments, "track_curvature=true", out=tmp_path / "broken")
    assert log_of(tmp_path / "broken") == tracked
