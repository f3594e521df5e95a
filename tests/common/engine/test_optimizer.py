import math
from copy import deepcopy

import pytest
import torch

from lowland.common.engine.network import GROWTH_INTERVAL, LossScale, Network
from lowland.common.engine.optimizer import OptimizerSettings, build_optimizer
from lowland.domaingen.settings import DomainOptimizer
from tests.helpers import backbone_of, plain_net, same_bits, snapshot

REFERENCES = {
    "sgd": lambda groups: torch.optim.SGD(groups, 0.03, momentum=0.9, nesterov=True),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize(("kind", "bias_decay"), [(OptimizerSettings, 0.0), (DomainOptimizer, 0.1)])
def test_it_follows_torchs_plain_optimizers(name, kind, bias_decay):
    torch.manual_seed(0)
    model, images = plain_net(3, 3).double().to(memory_format=torch.channels_last), torch.randn(5, 3, 8, 8).double()
    copy = deepcopy(model)
    ours = build_optimizer(
        Network(model), kind(name=name, lr=0.03, weight_decay=0.1, schedule="fixmatch", clip=0.5), steps=4
    )
    theirs = REFERENCES[name](
        [{"params": w, "weight_decay": 0.1 if w.ndim > 1 else bias_decay} for w in copy.parameters()]
    )
    for step in range(4):
        loss = model(images).square().sum()
        length = ours.step(ours.network.gradient(loss), loss, ours.scheduled_lr(step))
        copy.zero_grad()
        copy(images).square().sum().backward()
        assert length.item() == pytest.approx(torch.nn.utils.clip_grad_norm_(copy.parameters(), 0.5).item(), rel=1e-4)
        for group in theirs.param_groups:
            group["lr"] = 0.03 * math.cos(7 * math.pi * step / (16 * 4))
        theirs.step()
    torch.testing.assert_close(model.state_dict(), copy.state_dict(), atol=1e-6, rtol=1e-5)


def test_usbs_decay_also_spares_the_position_embedding_and_the_class_token():
    def decayed(decay_on):
        groups = build_optimizer(network, OptimizerSettings(decay_on=decay_on), 1).groups
        return {names[weight] for group in groups if group.weight_decay for weight in group.weights}

    network = Network(backbone_of(3, 32, name="test_vit").model)
    names = {weight: name for name, weight in network.weights.items()}
    assert decayed("kernels") ^ decayed("usb") == {"pos_embed", "cls_token"}


def test_schedules():
    linear = OptimizerSettings(lr=2.0, schedule="linear")
    assert [linear.lr_at(step, 100) for step in (0, 25, 100)] == pytest.approx([2, 1.5, 0])
    cosine = OptimizerSettings(lr=2.0, schedule="cosine")
    assert [cosine.lr_at(step, 100) for step in (0, 50, 100)] == pytest.approx([2, 1, 0])
    warm = OptimizerSettings(lr=2.0, schedule="constant", warmup=3)
    assert [warm.lr_at(step, 100) for step in range(5)] == [0.5, 1, 1.5, 2, 2]


def test_the_iam_papers_optimizer_is_plain_sgd_under_torchs_step_schedule():
    model, images = plain_net(3, 3).double(), torch.randn(5, 3, 8, 8).double()
    copy, keys = deepcopy(model), {"nesterov": False, "decay_on": "all", "schedule": "step"}
    ours = build_optimizer(Network(model), OptimizerSettings(lr=0.03, weight_decay=0.1, **keys), steps=10)
    theirs = torch.optim.SGD(copy.parameters(), 0.03, momentum=0.9, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(theirs, [3, 6, 8], 0.2)
    for step in range(10):
        loss = model(images).square().sum()
        ours.step(ours.network.gradient(loss), loss, ours.scheduled_lr(step))
        copy.zero_grad()
        copy(images).square().sum().backward()
        theirs.step()
        schedule.step()
    torch.testing.assert_close(model.state_dict(), copy.state_dict())


@pytest.mark.parametrize("name", [*REFERENCES, "muon"])
@pytest.mark.parametrize(
    "spoil", [lambda loss: loss + math.inf, lambda loss: (loss * 0).sqrt()], ids=["loss", "gradient"]
)
def test_a_step_that_is_not_finite_is_skipped_and_flagged(name, spoil):
    network = Network(plain_net(3, 1))
    before = snapshot(network.model)
    loss = spoil(network.model(torch.ones(1, 1, 8, 8)).sum())
    build_optimizer(network, OptimizerSettings(name=name), steps=1).step(
        network.gradient(loss), loss, torch.tensor(0.03)
    )
    assert same_bits(before, snapshot(network.model))
    assert network.loss_scale.diverged


@pytest.mark.parametrize(("dynamic", "expected"), [(True, 2.0**17), (False, 1.0)])
def test_only_fp16s_scale_grows_after_calm_steps(dynamic, expected):
    scale = LossScale(dynamic)
    for _ in range(GROWTH_INTERVAL):
        assert not scale.end_step(torch.tensor(1.0))
    assert scale.scale == expected


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9])
@pytest.mark.parametrize("nesterov", [True, False])
def test_sgd_on_a_parabola_turns_unstable_at_its_stated_edge(momentum, nesterov):
    def ends_at(share_of_edge):
        network = Network(torch.nn.Linear(1, 1, bias=False).double())
        settings = OptimizerSettings(
            lr=0.1, momentum=momentum, nesterov=nesterov, weight_decay=0.0, schedule="constant"
        )
        optimizer, weight = build_optimizer(network, settings, 1), torch.nn.init.ones_(network.model.weight)
        curvature = share_of_edge * 2 / optimizer.stability(0).lr
        for _ in range(300):
            optimizer.step(curvature * weight.detach().flatten(), torch.zeros(()), optimizer.scheduled_lr(0))
        return abs(weight.item())

    assert ends_at(0.98) < 0.1 < 10 < ends_at(1.02)


def test_adams_preconditioner_is_what_it_divides_by():
    network = Network(plain_net(3, 1).double())
    optimizer = build_optimizer(network, DomainOptimizer(lr=0.1, momentum=0.0), 1)
    for gradient in torch.randn(3, network.size).double():
        before = network.flatten(network.weights.values())
        optimizer.step(gradient, torch.zeros(()), optimizer.scheduled_lr(0))
    lr, preconditioner = optimizer.stability(0)
    moved = before - network.flatten(network.weights.values())
    torch.testing.assert_close(moved, lr * gradient / preconditioner, atol=0, rtol=1e-4)
