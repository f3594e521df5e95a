from copy import deepcopy

import pytest
import torch
from timm.optim import Muon
from torch import nn

import lowland
from lowland.common.engine.network import Network
from lowland.common.engine.optimizer import OptimizerSettings, build_optimizer
from tests.helpers import fail_before, make_step, same_bits, snapshot, tiny, weights_of

MUON = "optimizer.name=muon", "model.name=strided-cnn-2"


@pytest.mark.parametrize("nesterov", [True, False])
def test_hidden_kernels_follow_timms_muon_and_the_rest_adam(nesterov):
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(24, 96), nn.Tanh(), nn.Linear(96, 5)]
    model, images = nn.Sequential(*layers).to(memory_format=torch.channels_last), torch.randn(200, 4, 4, 4)
    copy, start = deepcopy(model), snapshot(model)
    keys = {"lr": 0.01, "momentum": 0.7, "weight_decay": 5.0, "nesterov": nesterov}
    ours = build_optimizer(Network(model, head="5"), OptimizerSettings(name="muon", schedule="constant", **keys), 3)
    hidden = [copy[0].weight, copy[3].weight]
    theirs = [
        Muon(hidden, ns_steps=3, ns_coefficients="original", adjust_lr_fn="original", **keys),
        torch.optim.Adam([copy[0].bias, copy[3].bias, *copy[5].parameters()], 0.001),
    ]
    for step in range(3):
        targets = torch.randn(200, 5)
        loss = (model(images) - targets).square().mean()
        ours.step(ours.network.gradient(loss), loss, ours.scheduled_lr(step))
        (copy(images) - targets).square().mean().backward()
        for optimizer in theirs:
            optimizer.step()
            optimizer.zero_grad()
    for name, weight in copy.state_dict().items():  # timm orthogonalizes in bf16
        decayed = start[name] * (0.95**3 if name in ("0.weight", "3.weight") else 1)
        assert (model.get_parameter(name) - weight).norm() < 0.05 * (weight - decayed).norm(), name


def test_the_trunk_waits_for_the_head():
    step, batches = make_step(*tiny("ssl", "erm", *MUON, "optimizer.head_only=1"), count=2)
    for index, batch in enumerate(batches):
        before = {name: weight.clone() for name, weight in step.network.weights.items()}
        step(batch, index)
        moved = {name for name, weight in step.network.weights.items() if not torch.equal(weight, before[name])}
        assert moved == (before.keys() if index else {f"{step.network.head}.weight", f"{step.network.head}.bias"})


def test_a_stopped_run_goes_on_with_its_momentum(tmp_path, monkeypatch):
    arguments = tiny("ssl", "remixmatch+iam+sft", *MUON, "data.strong_labeled=true")
    lowland.train(*arguments, out=tmp_path / "whole")
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*arguments, out=tmp_path / "broken")
    lowland.train(*arguments, out=tmp_path / "broken")
    assert same_bits(weights_of(tmp_path / "broken"), weights_of(tmp_path / "whole"))


def test_it_has_no_stability_threshold_to_track(refusal, tmp_path):
    assert "Muon" in refusal("train", *tiny("ssl", "erm", *MUON, "track_curvature=true"), "--out", tmp_path)
