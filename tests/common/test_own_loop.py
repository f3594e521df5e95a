"""`lowland.IAM` and `lowland.SFT` in a plain loop, against the trainer."""

from collections import OrderedDict
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint

import lowland
from lowland.run.launch import launch
from lowland.utils.distributed import init_distributed
from tests.helpers import PLAIN, make_step, noisy_net, plain_net, same_bits, snapshot, tiny

SGD = "optimizer={name: sgd, lr: 0.3, momentum: 0, weight_decay: 0, schedule: constant}", "steps=4", "batch_size=4"
IAM_SETTINGS = [
    {"rho": 0.5},
    {"rho": "auto", "beta": 30.0, "steps": 2},
    {"rho": 0.5, "carry": True, "subsample": 2, "halve_rho_at": 0.5},
]
SFT_SETTINGS = [{"rho": 0.5}, {"rho": 0.5, "alpha": 3.0, "every": 2, "train_on": "one", "targets": "refiner"}]


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.3)


def by_the_trainer(task, method, settings):
    """Returns copies of the first networks, the batches, and the trainer's networks after three steps."""
    keys = (f"{method}.{key}={value}" for key, value in settings.items())
    step, batches = make_step(*tiny(task, method, *SGD, PLAIN, "precision=fp32", "seed=3", *keys), count=3)
    models = [network.model for network in step.networks]
    first = deepcopy(models)
    for index, batch in enumerate(batches):
        step(batch, index)
    return first, batches, models


def check_iam(settings, share=lambda each: each, wrap=lambda model: model):
    (model,), batches, (expected,) = by_the_trainer("ssl", "iam", settings)
    without, wrapped = deepcopy(model), wrap(model)
    iam = lowland.IAM(wrapped, total_steps=4, seed=3, **settings)
    for batch in batches:
        (images,), (unlabeled,) = batch.labeled, batch.weak
        loss = cross_entropy(wrapped(share(images)), share(batch.labels))
        (loss + iam(torch.cat([share(images), share(unlabeled)]))).backward()
        cross_entropy(without(images), batch.labels).backward()
        for each in (model, without):
            sgd(each).step(), each.zero_grad()
        state, iam = iam.state_dict(), lowland.IAM(wrapped, total_steps=4, seed=3, **settings)
        iam.load_state_dict(state)
    assert (flat(model) - flat(expected)).norm() < 0.01 * (flat(without) - flat(expected)).norm()


def check_sft(settings, share=lambda each: each, wrap=lambda model: model):
    (model, refiner), batches, expected = by_the_trainer("domaingen", "sft", settings)
    sft = lowland.SFT(wrap(model), sgd(model), refiner, sgd(refiner), seed=3, **settings)
    for batch in batches:
        labels = batch.labels.chunk(len(batch.labeled))
        losses = sft.step([(share(images), share(own)) for images, own in zip(batch.labeled, labels, strict=True)])
    assert losses.keys() >= {"loss/labeled", "loss/refiner", "refiner/pce"}
    for ours, theirs in zip((model, refiner), expected, strict=True):
        torch.testing.assert_close(flat(ours), flat(theirs), atol=5e-5, rtol=0)


@pytest.mark.parametrize("settings", IAM_SETTINGS)
def test_a_loop_with_iam_reaches_the_trainers_weights(settings):
    check_iam(settings)


@pytest.mark.parametrize("settings", SFT_SETTINGS)
def test_a_loop_with_sft_reaches_the_trainers_weights(settings):
    check_sft(settings)


def on_two_processes():
    with init_distributed("cpu") as distributed:
        for check, settings in [*((check_iam, each) for each in IAM_SETTINGS), (check_sft, SFT_SETTINGS[0])]:
            check(settings, lambda each: each.chunk(2)[distributed.rank], DistributedDataParallel)
        model = DistributedDataParallel(WithDicts(), find_unused_parameters=True)
        for _ in range(2):
            inputs = {"pixel_values": torch.randn(4, 1, 8, 8)}
            (model(**inputs)["logits"].sum() + lowland.IAM(model, rho=1)(inputs)).backward()


def test_so_do_two_processes():
    launch(on_two_processes, 2)


class WithDicts(nn.Module):
    """Has the form of a Hugging Face model, with checkpointing and a weight that no pass uses."""

    def __init__(self):
        super().__init__()
        self.net, self.mask_token = plain_net(3, 1), nn.Parameter(torch.zeros(4))

    def forward(self, pixel_values, labels=None, scale=1):
        return OrderedDict(loss=None, logits=scale * checkpoint(self.net, pixel_values, use_reentrant=False))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_dicts_checkpointing_and_autocast_change_no_number(dtype):
    torch.manual_seed(0)
    model, images = WithDicts(), torch.randn(6, 1, 8, 8)
    plain = deepcopy(model.net)
    plain.mask_token = nn.Parameter(torch.zeros(4))  # so that both draw the same noise
    expected = lowland.IAM(plain, rho=0.3)(images)
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        model(images)  # which fills autocast's cache
        penalty = lowland.IAM(model, rho=0.3)(
            {"pixel_values": images, "labels": torch.zeros(6), "scale": torch.ones(3)}
        )
    (penalty + expected).backward()
    assert (penalty.item(), model.mask_token.grad) == (expected.item(), None)
    for ours, theirs in zip(model.net.parameters(), list(plain.parameters())[1:], strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sft_under_autocast_follows_its_steps_in_fp32(dtype):
    torch.manual_seed(0)
    batches = [({"pixel_values": torch.randn(size, 1, 8, 8)}, torch.arange(size) % 3) for size in (4, 6)]
    first, ends = (WithDicts(), WithDicts()), []
    for enabled in (False, True):
        model, refiner = deepcopy(first)
        sft = lowland.SFT(model, sgd(model), refiner, sgd(refiner))
        with torch.autocast("cpu", dtype, enabled=enabled):
            for _ in range(3):
                sft.step(batches)
        ends.append(parameters_to_vector(model.parameters()))
    assert 0 < (ends[0] - ends[1]).norm() < 0.05 * (ends[0] - flat(first[0])).norm()


def test_iam_leaves_the_model_alone_and_only_measures_without_gradients():
    model, images = noisy_net(3, 1), torch.randn(6, 1, 8, 8)
    iam, before = lowland.IAM(model, rho="auto", carry=True), snapshot(model)
    iam(images)
    state = deepcopy(iam.state_dict())
    with torch.inference_mode():
        assert iam(images.clone()) > 0
    assert (same_bits(before, snapshot(model)), same_bits(state["memory"], iam.state_dict()["memory"])) == (True, True)
    assert (iam.state_dict()["step"], "inconsistency/S" in iam.metrics) == (1, True)


def test_beside_pseudo_labels_the_penalty_is_capped():
    model, images = plain_net(3, 1), torch.randn(6, 1, 8, 8)
    assert lowland.IAM(model, rho=3)(images) > 0.01
    assert lowland.IAM(model, rho=3, with_pseudo_labels=True)(images).item() == pytest.approx(0.005)


def test_mistakes_are_named():
    model, images = plain_net(3, 1), torch.randn(2, 1, 8, 8)
    for call, cause in [
        (partial(lowland.IAM, model, roh=1), "roh"),
        (partial(lowland.IAM, model, halve_rho_at=0.5), "total_steps"),
        (partial(lowland.IAM(model), [images]), "tensor of images or a dict"),
        (partial(lowland.IAM(model[:2]), images), r"\[N, C\]"),
        (partial(lowland.IAM(deepcopy(model).bfloat16()), images), "weights in fp32"),
        (partial(lowland.SFT, model, sgd(model), model, sgd(model)), "share trainable weights"),
        (partial(lowland.SFT, model, sgd(model), deepcopy(model), sgd(model)), "Each optimizer"),
        (partial(lowland.SFT, model, sgd(model), model, sgd(model), frozen=True), "cache of features"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
