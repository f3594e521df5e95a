"""Three whole steps of the engine equal those of the plain functions in `scripts/twins.py`, in float64."""

import math
import re
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_map_only

from lowland.common.engine.passes import Pass
from lowland.ssl import remixmatch
from scripts import twins
from tests.helpers import ROOT, make_step, record_calls, tiny

STEPS, LR, DECAY, EMA, THRESHOLD = 3, 0.03, 5e-4, 0.2, 0.2
RECIPE = (
    "model.name=wrn-10-1",
    f"steps={STEPS}",
    f"ema={EMA}",  # its warm-up holds the decay below this in the first two steps
    "optimizer.name=sgd",
    "optimizer.decay_on=kernels",
    "optimizer.schedule=fixmatch",
    f"optimizer.lr={LR}",
    f"optimizer.weight_decay={DECAY}",
)


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Learner:
    """A copy of a network's model, with torch's own SGD, in which only kernels decay."""

    def __init__(self, network):
        self.model = deepcopy(network.model)
        kernels, rest = ([w for w in self.model.parameters() if (w.ndim > 1) == kind] for kind in (True, False))
        groups = [{"params": kernels, "weight_decay": DECAY}, {"params": rest}]
        self.optimizer = torch.optim.SGD(groups, LR, momentum=0.9, nesterov=True)

    def at(self, index):
        for group in self.optimizer.param_groups:
            group["lr"] = LR * math.cos(7 * math.pi * index / (16 * STEPS))
        return self.model, self.optimizer


def assert_same_steps(twin, task, method, *overrides):
    """Steps the engine and then `twin`, on each batch, and returns the engine's step."""
    step, batches = make_step(*tiny(task, method, *RECIPE, *overrides), count=STEPS)
    learners = [Learner(network) for network in step.networks]
    average = deepcopy(step.network.model)
    ours = [*(network.model for network in step.networks), step.average.model]
    for index, batch in enumerate(batches):
        batch = tree_map_only(torch.Tensor, lambda each: each.double() if each.is_floating_point() else each, batch)
        step(batch, index)
        twin(step, index, batch, *(each for learner in learners for each in learner.at(index)))
        twins.update_average(average, learners[0].model, min(EMA, (1 + index) / (10 + index)))
        for found, expected in zip(ours, [*(learner.model for learner in learners), average], strict=True):
            torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-10, rtol=0)
    assert all(each.running_mean.any() for each in average.modules() if isinstance(each, torch.nn.BatchNorm2d))
    return step


def test_sam():
    def twin(step, index, batch, model, optimizer):
        twins.sam(model, optimizer, torch.cat(batch.labeled), batch.labels)

    assert_same_steps(twin, "domaingen", "sam")


@pytest.mark.parametrize("as_printed", [False, True])
def test_sft(as_printed):
    def twin(step, index, batch, *learners):
        pair, labels = step.schedule(index).contexts["sft"].phase.pair, batch.labels.chunk(len(batch.labeled))
        twins.sft(*learners, batch.labeled, labels, pair, alpha, lambda1=0.3, lambda2=0.7, as_printed=as_printed)

    # At 90, the default for ten classes, every rival of an untrained refiner is cut down. At 1.1 only some are.
    alpha = 1.1 if as_printed else 90
    printed = ["sft.targets=refiner", "sft.train_on=one", f"sft.alpha={alpha}"] * as_printed
    assert_same_steps(twin, "domaingen", "sft", "sft.lambda1=0.3", "sft.lambda2=0.7", *printed)


def separate_passes(model, optimizer, labeled, labels, weak, strong, noise=None, *, threshold, beta=0, rho=0):
    """The passes of IAM's authors. Those over labeled and weak views, and then labeled ones, move the statistics."""
    with torch.no_grad():
        confidence, guesses = twins.run_at(model, weak).softmax(1).max(1)
    loss = (cross_entropy(twins.run_at(model, strong), guesses, reduction="none") * (confidence >= threshold)).mean()
    if noise:
        images = torch.cat([labeled, weak])
        log_p = model(images).log_softmax(1)

        def divergence(log_p, delta):
            return (log_p.exp() * (log_p - twins.run_at(model, images, delta).log_softmax(1))).sum(1).mean()

        start = [(3 / math.sqrt(sum(map(torch.numel, noise))) * piece).requires_grad_() for piece in noise]
        delta = twins.scaled(torch.autograd.grad(divergence(log_p.detach(), start), start), rho)
        loss = loss + beta * divergence(log_p, delta)
    twins.descend(optimizer, loss + cross_entropy(model(labeled), labels))


@pytest.mark.parametrize(
    ("method", "passes", "plain"),
    [
        ("fixmatch", "one", twins.fixmatch),
        ("fixmatch+iam", "one", partial(twins.fixmatch_iam, beta=2, rho=0.2)),
        ("fixmatch", "separate", separate_passes),
        ("fixmatch+iam", "separate", partial(separate_passes, beta=2, rho=0.2)),
    ],
    ids=["fixmatch", "iam", "fixmatch-separate", "iam-separate"],
)
def test_fixmatch(method, passes, plain, monkeypatch):
    draws, iam = record_calls(monkeypatch, Pass, "noise"), ["iam.beta=2", "iam.rho=0.2"] * ("iam" in method)

    def twin(step, index, batch, model, optimizer):
        noise = [step.network.unflatten(draws[index][1])] if iam else []
        plain(model, optimizer, *batch.labeled, batch.labels, *batch.weak, *batch.strong, *noise, threshold=THRESHOLD)

    step = assert_same_steps(twin, "ssl", method, f"fixmatch.threshold={THRESHOLD}", f"fixmatch.passes={passes}", *iam)
    assert 0.2 < step.meter.read()["pseudo_labels/accepted"] < 0.8


@pytest.mark.parametrize(("rho", "is_capped"), [(0.02, False), (0.5, True)])
def test_fixmatch_with_iams_default_weight(rho, is_capped, monkeypatch):
    draws = record_calls(monkeypatch, Pass, "noise")

    def twin(step, index, batch, model, optimizer):
        inputs = *batch.labeled, batch.labels, *batch.weak, *batch.strong, step.network.unflatten(draws[index][1])
        twins.fixmatch_iam(model, optimizer, *inputs, threshold=THRESHOLD, rho=rho)

    logged = assert_same_steps(
        twin, "ssl", "fixmatch+iam", f"fixmatch.threshold={THRESHOLD}", f"iam.rho={rho}"
    ).meter.read()
    assert logged["loss/iam"] == pytest.approx(0.005 if is_capped else logged["inconsistency/S"])


def test_remixmatch(monkeypatch):
    blends, usual = record_calls(monkeypatch, remixmatch, "blended"), torch.full((10,), 0.1)

    def twin(step, index, batch, model, optimizer):
        (_, partners, shares, _), _ = blends[index]
        assert sorted(partners.tolist()) == list(range(12)) != partners.tolist()
        assert 0 < shares.min() < shares.max() < 0.5
        inputs = *batch.labeled, batch.labels, *batch.weak, *batch.strong
        twins.remixmatch(model, optimizer, *inputs, usual, partners, shares)

    assert_same_steps(twin, "ssl", "remixmatch")


def test_the_manual_shows_the_whole_file():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plain-steps.md").read_text("utf-8"), re.DOTALL)
    _, code = (ROOT / "scripts/twins.py").read_text("utf-8").split('"""\n\n', 1)
    assert "\n\n".join(blocks) == code
    assert "lowland" not in code
