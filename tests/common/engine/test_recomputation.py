"""Gradient checkpointing inside a model changes no number. The reference is the same model without it."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import timm
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

import lowland
from lowland.common.capture import CapturedStep
from lowland.common.engine import compilation
from lowland.common.engine.network import ForwardOptions, Network, ParallelConfig
from lowland.common.engine.passes import Pass
from lowland.curvature.landscape import Landscape
from lowland.curvature.measures import Measures
from tests.helpers import make_step, snapshot, tiny
from tests.recorder import use_recorder

both_kinds = pytest.mark.parametrize("reentrant", [False, True])
assert_same = partial(torch.testing.assert_close, atol=1e-12, rtol=1e-12)


class Segment(nn.Sequential):
    """Checkpoints its layers, unless `reentrant` is None."""

    def __init__(self, reentrant, *layers):
        super().__init__(*layers)
        self.reentrant = reentrant

    def forward(self, features):
        if self.reentrant is None:
            return super().forward(features)
        return checkpoint(super().forward, features, use_reentrant=self.reentrant)


def net(num_classes=3, in_chans=1, reentrant=None, dropout=0.3):
    """Two segments, of which the second holds a third."""

    def layers(inputs):
        return nn.Conv2d(inputs, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout(dropout)

    torch.manual_seed(0)
    first = Segment(reentrant, *layers(in_chans))
    second = Segment(reentrant, *layers(4), Segment(reentrant, *layers(4)), *layers(4))
    return nn.Sequential(first, second, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, num_classes))


def checkpointed(step, reentrant):
    for segment in (module for network in step.networks for module in network.model.modules()):
        if isinstance(segment, Segment):
            segment.reentrant = reentrant
    return step


def images(dtype=torch.float64):
    return torch.randn(8, 1, 4, 4, dtype=dtype, generator=torch.Generator().manual_seed(1))


def outcome(model, options=ForwardOptions(), **settings):  # noqa: B008
    """The gradient of a loss of a clean and a perturbed pass, and the buffers after it."""
    network = Network(model, **settings)
    network.other_weights["other"] = {name: 0.5 * weight.detach() for name, weight in network.weights.items()}
    forward = Pass(network, [images(network.dtype)], seed=0, options=options)
    outputs = *forward.graph, *forward.run(0.1 * forward.noise(0))
    if options.weights == "other":
        return forward.input_gradient(lambda logits: logits.sin().sum()), snapshot(model)
    return network.gradient(sum(output.sin().sum() for output in outputs)), snapshot(model)


@both_kinds
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"parallel": ParallelConfig(micro_batches=2)},
        {"parallel": ParallelConfig(micro_batches=2, local=True)},
        {"parallel": ParallelConfig(sync_batchnorm=True)},
        {"options": ForwardOptions(layers=("1.1", "1.4.0"))},
        {"options": ForwardOptions(weights="other")},
    ],
    ids=["plain", "micro-batches", "local", "synchronized", "layers", "other-weights"],
)
def test_a_pass_has_the_same_gradient_and_moves_the_statistics_once(settings, reentrant):
    assert_same(outcome(net(reentrant=reentrant).double(), **settings), outcome(net().double(), **settings))


def test_under_autocast():
    assert_same(outcome(net(reentrant=False), precision="bf16"), outcome(net(), precision="bf16"))


@pytest.mark.parametrize("layers", [(), ("1.1",)])  # a hook makes torch leave its segment uncompiled
def test_compiled(layers, monkeypatch):
    compile = torch.compile  # this backend traces as much, but generates no code
    monkeypatch.setattr("torch.compile", lambda model, options, **rest: compile(model, backend="aot_eager", **rest))
    monkeypatch.setattr(compilation, "warn", pytest.fail)
    options = ForwardOptions(layers=layers)
    assert_same(outcome(net(reentrant=False).double(), options, compiled=True), outcome(net().double(), options))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_inductor_keeps_a_segments_dropout_masks(monkeypatch):
    monkeypatch.setattr(compilation, "warn", pytest.fail)
    torch.testing.assert_close(outcome(net(reentrant=False), compiled=True), outcome(net()), atol=1e-4, rtol=1e-4)


def test_a_segment_sees_a_buffer_as_it_first_found_it_and_tied_weights_stay_tied():
    def model(reentrant):
        torch.manual_seed(0)
        shared, tied, twin = spectral_norm(nn.Linear(16, 16)), nn.Linear(16, 16), nn.Linear(16, 16)
        nn.init.normal_(shared.parametrizations.weight.original)  # so that each call moves its power iteration
        twin.weight = tied.weight
        segments = (Segment(reentrant, shared, layer, nn.Tanh()) for layer in (tied, twin))
        return nn.Sequential(nn.Flatten(), *segments).double()

    assert_same(outcome(model(False)), outcome(model(None)))


@pytest.mark.parametrize("measure", ["local_inconsistency", "hessian_top", "fisher_top"])
def test_a_layer_that_the_model_holds_twice_gets_its_own_weights_back(measure):
    layer = nn.Linear(16, 16)
    model = nn.Sequential(nn.Flatten(), layer, nn.Tanh(), layer).double()
    weight = layer.weight
    getattr(Measures(Landscape(model, images(), torch.arange(8)), 2), measure)()
    assert layer.weight is weight


@pytest.mark.filterwarnings("ignore:None of the inputs")  # from the user's own reentrant pass
@both_kinds
def test_local_inconsistency_adds_to_a_loss_of_the_users_own(reentrant):
    def gradient(model):
        own = cross_entropy(model(images().requires_grad_()), torch.arange(8) % 3)
        (own + 100 * lowland.local_inconsistency(model, images())).backward()
        return [weight.grad for weight in model.parameters()]

    assert_same(gradient(net(reentrant=reentrant).double()), gradient(net().double()))


def test_local_inconsistency_of_a_timm_model_over_two_backward_passes():
    def measured(checkpointing):
        torch.manual_seed(0)
        model = timm.create_model("test_resnet", in_chans=1, num_classes=3, zero_init_last=False).double()
        model.set_grad_checkpointing(checkpointing)
        inconsistency = lowland.local_inconsistency(model, images())
        inconsistency.backward(retain_graph=True)
        inconsistency.backward()
        return inconsistency, [weight.grad for weight in model.parameters()], snapshot(model)

    assert_same(measured(True), measured(False))


@both_kinds
@pytest.mark.parametrize(
    "measure", ["local_inconsistency", "sam_sharpness", "hessian_top", "fisher_top", "noise_trace"]
)
def test_measures_of_curvature(measure, reentrant):
    def measured(model):
        return getattr(Measures(Landscape(model.double().eval(), images(), torch.arange(8) % 3), 2), measure)().value

    assert measured(net(reentrant=reentrant)) == pytest.approx(measured(net()), rel=1e-9)


@pytest.mark.parametrize(("task", "method"), [("ssl", "fixmatch+sam+iam"), ("ssl", "vat"), ("domaingen", "sft")])
def test_whole_steps(task, method):
    def trained(reentrant):
        step, batches = make_step(*tiny(task, method, f"model.name={__name__}:net"), count=2)
        for index, batch in enumerate(batches):
            checkpointed(step, reentrant)(batch, index)
        return [snapshot(network.model) for network in step.networks]

    torch.testing.assert_close(trained(False), trained(None))


def test_the_step_is_still_captured(monkeypatch):
    use_recorder(monkeypatch)
    step, batches = make_step(*tiny("ssl", "fixmatch+iam", f"model.name={__name__}:net"), count=2)
    for module in step.network.model.modules():
        if isinstance(module, nn.Dropout):
            module.eval()
    runner = CapturedStep(checkpointed(step, False))
    for index, batch in enumerate(batches):
        runner(batch, index)
    assert (runner.fault, len(runner.replays)) == ("", 1)


def test_a_graph_holds_neither_a_segments_activations_nor_its_perturbed_weights():
    model, seen = net(reentrant=False), []
    model[0][0].register_forward_hook(lambda layer, _, output: seen.extend(map(weakref.ref, (layer.weight, output))))
    forward = Pass(Network(model, parallel=ParallelConfig(micro_batches=2)), [images(torch.float32)], seed=0)
    logits = forward.at(forward.noise(0))
    gc.collect()
    assert logits.requires_grad
    assert [each() for each in seen] == [None] * 4


def test_torch_stays_as_it_is_for_other_threads_and_after_an_error():
    before, nodes = dict(vars(torch.utils.checkpoint)), []

    def elsewhere():
        Network(net()).run(images(torch.float32), None, False, ForwardOptions())
        nodes.append(checkpoint(torch.sin, images().requires_grad_(), use_reentrant=True).grad_fn.name())

    def interrupt(*_):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(elsewhere).result()
        assert vars(torch.utils.checkpoint) != before
        raise ZeroDivisionError

    model = net(reentrant=False)
    model.register_forward_hook(interrupt)
    with pytest.raises(ZeroDivisionError):
        lowland.local_inconsistency(model, images(torch.float32))
    assert nodes == ["CheckpointFunctionBackward"]
    assert vars(torch.utils.checkpoint) == before
