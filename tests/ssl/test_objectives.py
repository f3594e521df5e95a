"""Each semi-supervised loss and its gradient against its formula, written out on the model itself."""

import math
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize

from lowland.common.context import Context
from lowland.common.part_runner import PartRunner
from lowland.ssl import mixmatch
from lowland.ssl.finessl import margin_losses
from tests.helpers import flat_gradient, gradients_of, make_step, plain_net, record_calls, same_steps, snapshot, tiny

SKEWED = "data.labels=30", "data.imbalance=10"
SHARP = f"model.name={__name__}:sharp_net"


def sharp_net(num_classes, in_chans):
    """Confident enough for the tests' thresholds to accept some pseudo-labels."""
    model = plain_net(num_classes, in_chans)
    model[-1].weight.data *= 2
    return model


def start(method, *overrides, count=4):
    step, batches = make_step(*tiny("ssl", method, SHARP, "steps=5", *overrides), count=count)
    return step, step.network.model, batches


def follow(method, expected, *overrides):
    """`expected` gets the step, its number, the model and the batch, and gives what is added to the labeled loss."""
    step, model, batches = start(method, *overrides)
    accepted = []
    for index, batch in enumerate(batches):
        loss = cross_entropy(model(batch.labeled[0]), batch.labels) + expected(step, index, model, batch)
        found = gradients_of(step, batch, index)
        accepted += found.pseudo_labels.weights.tolist()
        torch.testing.assert_close((found.loss, found.model), (loss, flat_gradient(loss, model)), atol=1e-5, rtol=1e-4)
        step.update(found, step.optimizer.scheduled_lr(index))
    assert len(set(accepted)) > 1


def guess(model, views):
    return model(views[0]).softmax(1).detach()


def masked(logits, targets, accepted):
    return (cross_entropy(logits, targets, reduction="none") * accepted).mean()


def test_pseudolabel():
    def expected(step, index, model, batch):
        q = guess(model, batch.weak)
        return 2 * min(1, index / 2) * masked(model(batch.weak[0]), q.argmax(1), q.amax(1) >= 0.14)

    follow("pseudolabel", expected, "pseudolabel.weight=2")


def test_after_its_ramp_pseudolabel_is_fixmatch_on_weak_views():
    (ours, _, _), (theirs, _, (batch, *_)) = start("pseudolabel"), start("fixmatch", "fixmatch.threshold=0.14")
    found = gradients_of(ours, batch, 2)
    assert 0 < found.pseudo_labels.weights.mean() < 1
    torch.testing.assert_close(found.model, gradients_of(theirs, batch._replace(strong=batch.weak), 2).model)


@pytest.mark.parametrize("method", ["pseudolabel", "meanteacher", "vat"])
def test_unlabeled_passes_leave_the_statistics_alone(method):
    (ours, (batch,)), (plain, _) = (make_step(*tiny("ssl", each)) for each in (method, "erm"))
    gradients_of(ours, batch, 3), gradients_of(plain, batch._replace(weak=[]), 3)
    torch.testing.assert_close(snapshot(ours.network.model[1]), snapshot(plain.network.model[1]))


def test_meanteacher_teaches_the_model_and_never_the_teacher():
    step, model, batches = start("meanteacher")
    for index, batch in enumerate(batches):
        step.schedule(index)
        assert not torch.equal(batch.weak[0], batch.second_weak[0])
        consistency = mse_loss(model(batch.weak[0]).softmax(1), guess(step.average.model, batch.second_weak))
        loss = cross_entropy(model(batch.labeled[0]), batch.labels) + 50 * min(1, index / 2) * consistency
        torch.testing.assert_close(gradients_of(step, batch, index).model, flat_gradient(loss, model))
        step(batch, index)
    assert not torch.equal(model[0].weight, step.average.model[0].weight)
    assert all(weight.grad is None for weight in step.average.model.parameters())


def test_meanteacher_is_content_with_equal_weights_and_views():
    step, _, batches = start("meanteacher", "ema=1e-12")
    for index, batch in enumerate(batches):
        step(batch._replace(second_weak=[batch.weak[0].clone()]), index)
    assert step.meter.read()["loss/unlabeled"] == pytest.approx(0, abs=1e-10)


def test_vat(monkeypatch):
    noises = record_calls(monkeypatch, Context, "randn_like")
    step, model, (batch, *_) = start("vat", "vat.epsilon=2")
    found, x, q = gradients_of(step, batch, 1), batch.weak[0].double(), guess(model, batch.weak).double()
    model = deepcopy(model).double()

    def divergence(change):
        return (q * (q.log() - model(x + change).log_softmax(1))).sum(1).mean()

    r = (1e-2 * normalize(noises[0][1].flatten(1)).view_as(x).double()).requires_grad_()
    (d,), p = torch.autograd.grad(divergence(r), r), model(x).softmax(1)
    loss = cross_entropy(model(batch.labeled[0].double()), batch.labels) - 0.06 * (p * p.log()).sum(1).mean()
    loss += 0.5 * divergence(2 * normalize(d.flatten(1)).view_as(x))
    torch.testing.assert_close(found.model, flat_gradient(loss, model).float(), atol=1e-4, rtol=1e-3)


class TwoClasses(nn.Linear):
    def __init__(self, num_classes, in_chans):
        super().__init__(64, 2)

    def forward(self, images):
        return nn.functional.pad(super().forward(images.flatten(1)), (0, 8), value=-50.0)


def test_vat_moves_each_image_across_a_linear_boundary(monkeypatch):
    goals = record_calls(monkeypatch, PartRunner, "goal")
    step, model, (batch, *_) = start("vat", f"model.name={__name__}:TwoClasses")
    gradients_of(step, batch)
    change = (goals[-1][1].views[0] - batch.weak[0]).flatten(1)
    along = change @ normalize(model.weight[0] - model.weight[1], dim=0)
    torch.testing.assert_close((along.abs(), change.norm(dim=1)), (torch.full((8,), 6.0),) * 2)


@pytest.mark.parametrize("tsa", ["null", "linear", "exp"])
def test_uda(tsa):
    def expected(step, index, model, batch):
        logits, q, t = model(batch.labeled[0]), guess(model, batch.weak), index / 5
        bound = 0.1 + 0.9 * {"null": 1, "linear": t, "exp": math.exp(5 * t - 5)}[tsa]
        kept = logits.softmax(1)[range(4), batch.labels] <= bound
        annealed = cross_entropy(logits[kept], batch.labels[kept]) - cross_entropy(logits, batch.labels)
        return annealed + masked(model(batch.strong[0]), normalize(q**2.5, p=1), q.amax(1) >= 0.14)

    follow("uda", expected, f"uda.tsa={tsa}")


def test_mixmatch(monkeypatch):
    blends = record_calls(monkeypatch, mixmatch, "blended")
    step, model, (batch, *_) = start("mixmatch")
    found, own = gradients_of(step, batch, 1), 1 - step.schedule(1).contexts["mixmatch"].scalars["other"]
    (_, partners, *_), _ = blends[0]
    assert 0.5 <= own < 1
    assert sorted(partners.tolist()) == list(range(20)) != partners.tolist()
    q = normalize(((guess(model, batch.weak) + guess(model, batch.second_weak)) / 2) ** 2, p=1)
    x, y = torch.cat(batch.labeled + batch.weak + batch.second_weak), torch.cat([torch.eye(10)[batch.labels], q, q])
    logits, y = model(own * x + (1 - own) * x[partners]), own * y + (1 - own) * y[partners]
    loss = cross_entropy(logits[:4], y[:4]) + 50 * mse_loss(logits[4:].softmax(1), y[4:])
    torch.testing.assert_close((found.loss, found.model), (loss, flat_gradient(loss, model)))


def test_adamatch():
    means = {"a": 0.1}

    def expected(step, index, model, batch):
        p, q = guess(model, batch.labeled), guess(model, batch.weak)
        means.update(a=(means["a"] + p.mean(0)) / 2, b=(means.get("b", q.mean(0)) + q.mean(0)) / 2)
        q = normalize(q * means["a"] / means["b"], p=1)
        return masked(model(batch.strong[0]), q.argmax(1), q.amax(1) >= 0.95 * p.amax(1).mean())

    follow("adamatch", expected)


def test_adamatch_is_fixmatch_with_equal_means_and_confident_labeled_images():
    ours, model, (batch, *_) = start("adamatch", "adamatch={threshold: 0.16, momentum: 0.999999}")
    theirs, _, _ = start("fixmatch")
    ours.memory_of("objective").update(labeled=torch.full((10,), 0.1), weak=torch.full((10,), 0.1))
    for each in (model, theirs.network.model):
        each.register_forward_hook(lambda _, images, logits: torch.cat([1e4 * logits[:4], logits[4:]]))
    found, expected = (gradients_of(step, batch).pseudo_labels for step in (ours, theirs))
    assert 0 < found.weights.mean() < 1
    torch.testing.assert_close(found, expected)


def test_simmatch():
    recent, banks = [], []

    def expected(step, index, model, batch):
        def embed(views):
            return normalize(step.modules["simmatch"].network.model(model[:-1](views[0])))

        if not banks:
            banks.append(normalize(torch.randn(20, 128, generator=torch.Generator().manual_seed(0))))
            step.memory_of("objective")["bank"] = banks[0].clone()
        bank, rows, y = banks[-1], step.counts.labeled_rows.tolist(), step.counts.labels
        banks.append(bank.clone())
        for row, e in zip(batch.labeled_rows.tolist(), embed(batch.labeled).detach(), strict=True):
            banks[-1][rows.index(row)] = normalize(0.7 * bank[rows.index(row)] + 0.3 * e, dim=0)
        recent.append(guess(model, batch.weak).mean(0))
        q = normalize(guess(model, batch.weak) / torch.stack(recent[-3:]).mean(0), p=1)
        if index < 2:
            return masked(model(batch.strong[0]), q, q.amax(1) >= 0.12)
        s = (embed(batch.weak).detach() @ bank.T / 0.1).softmax(1)
        target = 0.9 * q + 0.1 * s @ torch.eye(10)[y]
        instance = cross_entropy(embed(batch.strong) @ bank.T / 0.1, normalize(s * q[:, y], p=1))
        return masked(model(batch.strong[0]), target, target.amax(1) >= 0.12) + instance

    follow("simmatch", expected)


def test_finessl_whose_second_head_sends_the_features_no_gradient():
    learned, margins = {}, []

    def expected(step, index, model, batch):
        second, q = step.modules["finessl"].network.model, guess(model, batch.weak)
        counts = torch.tensor([list(learned.values()).count(k) for k in range(10)])
        b = counts / max(1, counts.max())
        margins.append(m := 8 * (b.max() - b.min()) * (1 - b) / (1 + b))
        confident, y, strong = q.amax(1) >= 0.14, q.argmax(1), torch.cat(batch.strong + batch.second_strong)
        learned.update(zip(batch.unlabeled_rows[confident].tolist(), y[confident].tolist(), strict=True))

        def with_margin(images, y):
            return cross_entropy(model(images) + m[y, None] * (1 - torch.eye(10)[y]), y, reduction="none")

        with torch.no_grad():
            weights, y, kept = second(model[:-1](batch.weak[0])).softmax(1).amax(1), y.repeat(2), confident.repeat(2)
            smoothed = torch.full((10, 10), 0.5 / 9).fill_diagonal_(0.5)[y]
            own = cross_entropy(second(model[:-1](batch.labeled[0])), batch.labels)
            own += cross_entropy(second(model[:-1](strong))[kept], smoothed[kept]) if kept.any() else 0
        labeled = with_margin(batch.labeled[0], batch.labels).mean() - cross_entropy(
            model(batch.labeled[0]), batch.labels
        )
        return labeled + 3 * (weights.repeat(2) * with_margin(strong, y)).mean() + own

    follow("finessl", expected)
    assert not margins[0].any()
    assert margins[-1].max() == 8


def test_finessl_has_no_margin_at_equal_counts_and_forgets_them_every_500_steps():
    step, _, (batch, *_) = start("finessl", "finessl.threshold=1", "steps=1000")
    plain = gradients_of(step, batch).loss
    learned = step.memory_of("objective")["learned"]
    learned[:20] = torch.arange(20) % 10
    assert gradients_of(step, batch, 499).loss == plain
    learned[20] = 3
    assert gradients_of(step, batch, 499).loss > plain == gradients_of(step, batch, 500).loss
    logits = torch.tensor([[50.0, -50.0]])
    torch.testing.assert_close(margin_losses(logits, torch.zeros(2)), -logits.log_softmax(1))


def test_debiaspl():
    means = [torch.full((10,), 0.1)]

    def expected(step, index, model, batch):
        q = (model(batch.weak[0]) - 0.4 * means[-1].log()).softmax(1)
        means.append((means[-1] + guess(model, batch.weak).mean(0)) / 2)
        return masked(model(batch.strong[0]) + 0.4 * means[-1].log(), q.argmax(1), q.amax(1) >= 0.16)

    follow("debiaspl", expected)


def test_logitadjust_shifts_the_labeled_loss_alone():
    def expected(step, index, model, batch):
        logits, q = model(batch.labeled[0]), guess(model, batch.weak)
        prior = torch.tensor([30, 23, 17, 13, 10, 8, 6, 5, 3, 3]) / 118
        adjusted = cross_entropy(logits + 0.5 * prior.log(), batch.labels) - cross_entropy(logits, batch.labels)
        return adjusted + masked(model(batch.strong[0]), q.argmax(1), q.amax(1) >= 0.16)

    follow("fixmatch+logitadjust", expected, "logitadjust.tau=0.5", *SKEWED)


@pytest.mark.parametrize(
    ("special", "plain"),
    [
        ("uda uda.temperature=1e-7 uda.threshold=0.16 uda.tsa=null", "fixmatch"),
        ("mixmatch mixmatch.weight=0 mixmatch.alpha=1e-4", "erm"),
        (
            "simmatch simmatch.alpha=1 simmatch.instance_weight=0 simmatch.align_over=0 simmatch.threshold=0.14",
            "uda uda.temperature=1 uda.tsa=null",
        ),
        ("debiaspl debiaspl.tau=0", "fixmatch"),
        ("debiaspl debiaspl.momentum=0.99999999", "fixmatch"),
        ("fixmatch+logitadjust", "fixmatch"),
    ],
)
def test_a_part_reduces_to_a_simpler_one(special, plain):
    same_steps(tiny("ssl", *special.split(), SHARP), tiny("ssl", *plain.split(), SHARP), count=4)


@pytest.mark.parametrize("shift", ["logitadjust", "debiaspl"])
@pytest.mark.parametrize("objective", ["meanteacher", "mixmatch", "finessl", "simclr"])
def test_shifts_are_refused_with_an_objective_that_takes_none(shift, objective, refusal):
    message = refusal("train", *tiny("ssl", f"{objective}+{shift}"))
    assert ("needs labels" if objective == "simclr" else "takes no logit adjustment") in message
