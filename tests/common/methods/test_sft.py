import pytest
import torch
from torch.nn.functional import cross_entropy

import lowland
from lowland.common.context import Context, Counts, Memory
from lowland.common.engine.network import Network
from lowland.common.engine.optimizer import OptimizerSettings, build_optimizer
from lowland.common.methods import sft as refiner_module
from lowland.common.methods.sft import Sft, SftRelabeler
from lowland.common.objective import PseudoLabels
from lowland.utils.meter import Meter
from tests.helpers import CPU, flat_gradient, make_step, moved, plain_net, same_bits, snapshot, tiny

RHO, ALPHA = 0.2, 90


def setting(task, method, **settings):
    """A model, a refiner and a batch, all in float64."""
    _, (batch,) = make_step(*tiny(task, method))
    batch = batch._replace(labeled=[v.double() for v in batch.labeled], weak=[v.double() for v in batch.weak])
    torch.manual_seed(0)
    model, network = (Network(plain_net(10, 1).double()) for _ in range(2))
    domains = [f"domain{index}" for index in range(len(batch.labeled))]
    optimizer = build_optimizer(network, OptimizerSettings(), 1)
    return model, SftRelabeler(Sft(**settings), RHO, optimizer, domains, bool(batch.strong)), batch


def context_of(refiner, model, seed=0, step=0):
    counts = Counts(10, 20, 20, 20, len(refiner.domains))
    _, phase = refiner.settings.schedule(step, seed, counts)
    return Context(step, seed, Memory(CPU), counts, phase=phase, meter=Meter(CPU), network=model)


def loss_of(refiner, batch, context, pseudo_labels=None):
    return refiner.loss(refiner.relabel(batch, context), pseudo_labels, context)


def uphill(model, images, soft):
    gradient = flat_gradient(cross_entropy(model(images), soft.detach()), model)
    return moved(model, RHO * gradient / gradient.norm())


def sharpness(model, higher, images, soft):
    return cross_entropy(higher(images), soft) - cross_entropy(model(images), soft)


@pytest.mark.parametrize(("lambda1", "lambda2"), [(1.0, 0.0), (0.0, 1.0), (0.3, 0.7)])
def test_each_lambda_term_changes_the_gradient_as_finite_differences_say(lambda1, lambda2):
    def gradient(**lambdas):
        model, refiner, batch = setting("domaingen", "sft", **lambdas)
        context, network = context_of(refiner, model, seed=3), refiner.optimizer.network
        return network.gradient(loss_of(refiner, batch, context)), model.model, network.model, batch, context

    without, *_ = gradient(lambda1=0.0, lambda2=0.0)
    found, model, network, batch, context = gradient(lambda1=lambda1, lambda2=lambda2)
    pair = [batch.labeled[domain] for domain in context.phase.pair]
    higher = [uphill(model, images, network(images).softmax(1)) for images in pair]

    def terms(at):
        first, second = (sharpness(model, up, x, at(x).softmax(1)) for up, x in zip(higher, pair, strict=True))
        return (lambda1 * first + lambda2 * abs(first - second)).item()

    for direction in torch.randn(5, len(found)).double():
        slope = (terms(moved(network, 1e-6 * direction)) - terms(moved(network, -1e-6 * direction))) / 2e-6
        assert abs(slope) > 1e-5
        assert ((found - without) @ direction).item() == pytest.approx(slope, rel=1e-4)
    domains = zip(batch.labeled, batch.labels.chunk(len(batch.labeled)), strict=True)
    pce = sum(lowland.projection_cross_entropy(network(images), labels, ALPHA) for images, labels in domains)
    torch.testing.assert_close(without, flat_gradient(pce, network))


@pytest.mark.parametrize("accepted", [0, 3])
def test_without_domains_the_accepted_images_are_the_second_one(accepted):
    model, refiner, batch = setting("ssl", "fixmatch+sft", lambda1=0.3, lambda2=0.7)
    guesses, context = torch.arange(8), context_of(refiner, model)
    found = loss_of(refiner, batch, context, PseudoLabels(guesses, (guesses < accepted).double()))

    network, groups = refiner.optimizer.network.model, [batch.labeled[0], batch.weak[0][:accepted]]
    softs = [network(images).softmax(1) for images in groups[: 1 + bool(accepted)]]
    measured = [sharpness(model.model, uphill(model.model, x, y), x, y) for x, y in zip(groups, softs, strict=False)]
    expected = lowland.projection_cross_entropy(
        network(torch.cat(groups)), torch.cat([batch.labels, guesses[:accepted]]), ALPHA
    )
    torch.testing.assert_close(found, expected + 0.3 * measured[0] + 0.7 * abs(measured[0] - measured[-1]))
    assert ("refiner/sharpness_gap" in context.meter.read()) == bool(accepted)


def test_the_model_gets_the_targets_and_domains_that_the_settings_name():
    _, refiner, batch = setting("domaingen", "sft")
    output = refiner.relabel(batch, context_of(refiner, None))
    projected = lowland.project_labels(output.logits.softmax(1), batch.labels, ALPHA)
    torch.testing.assert_close(output.relabeled.labels, projected)

    _, refiner, batch = setting("domaingen", "sft", targets="refiner", train_on="one")
    context = context_of(refiner, None)
    (images,), soft, _, _, _, rows, *_ = refiner.relabel(batch, context).relabeled
    assert images is batch.labeled[context.phase.pair[0]]
    assert torch.equal(rows, batch.labeled_rows.view(5, -1)[context.phase.pair[0]])
    torch.testing.assert_close(soft, refiner.optimizer.network.model(images).softmax(1))
    assert not soft.requires_grad


@pytest.mark.parametrize("classes", [2, 7, 345])
def test_by_default_the_true_class_keeps_ten_elevenths_of_any_number(classes):
    labels = torch.arange(2)
    assert Sft().soften(torch.zeros(2, classes), labels)[labels, labels].tolist() == pytest.approx(
        [10 / 11] * 2, abs=1e-5
    )


def test_every_ordered_pair_of_different_domains_is_drawn():
    _, refiner, _ = setting("domaingen", "sft")
    pairs = {context_of(refiner, None, seed).phase.pair for seed in range(200)}
    assert pairs == {(a, b) for a in range(5) for b in range(5) if a != b}


def test_the_refiner_trains_from_its_own_start_and_measures_at_the_new_weights(monkeypatch):
    step, (batch,) = make_step(*tiny("domaingen", "sft", "sam.rho=0.02"))
    refiner, measured_at = step.refiner.optimizer.network.model, []
    before, measure = snapshot(refiner), refiner_module.sharpness
    assert step.refiner.rho == 0.02
    assert not same_bits(before, snapshot(step.network.model))

    def watched(forward, mass, rho):
        measured_at.append(snapshot(forward.network.model))
        return measure(forward, mass, rho)

    monkeypatch.setattr(refiner_module, "sharpness", watched)
    step(batch, 0)
    assert not same_bits(before, snapshot(refiner))
    assert [same_bits(weights, snapshot(step.network.model)) for weights in measured_at] == [True, True]


def test_sharpness_that_is_measured_now_and_then_weighs_the_same_on_average():
    def losses(**settings):
        model, refiner, batch = setting("domaingen", "sft", **settings)
        return torch.stack([loss_of(refiner, batch, context_of(refiner, model, step=step)) for step in range(3)])

    lazy = losses(every=3)
    torch.testing.assert_close(lazy.mean(), losses().mean())
    torch.testing.assert_close(lazy[1:], losses(lambda1=0.0, lambda2=0.0)[1:])


def test_a_small_refiner_of_ours_trains_its_own_statistics_beside_a_frozen_model():
    overrides = "model.name=wrn-10-1", "model.freeze_batchnorm=true", "sft.model=cnn-2"
    step, (batch,) = make_step(*tiny("domaingen", "sft", *overrides))
    refiner = step.refiner.optimizer.network
    step(batch, 0)
    assert refiner.size < step.network.size / 20
    assert refiner.model[2].running_mean.any()


def test_the_distance_from_smoothing_is_what_no_smoothing_could_give():
    soft, labels = torch.tensor([[0.8, 0.1, 0.1], [0.0, 0.6, 0.4]]), torch.tensor([0, 1])
    assert refiner_module.distance_from_smoothing(soft[:1], labels[:1]) == pytest.approx(0, abs=1e-7)
    assert refiner_module.distance_from_smoothing(soft, labels) == pytest.approx(0.1)
