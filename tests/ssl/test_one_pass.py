"""Pseudo-labels and local inconsistency come from the batch statistics that labels are learned under."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from lowland.common import step as stepping
from lowland.common.data.batches import Batch
from lowland.common.engine.network import Network
from lowland.common.objective import AuxiliaryLoss, Goal, supervised
from lowland.ssl.freematch import FreeMatch
from scripts.studies import collapse
from tests.helpers import PLAIN, context_for, gradients_of, make_step, record_calls, same_bits, snapshot, tiny

SUCCESSORS = ["fixmatch", "flexmatch", "freematch", "softmatch", "adamatch", "uda", "simmatch", "debiaspl"]


@pytest.mark.parametrize("method", [*SUCCESSORS, "fixmatch+iam", "fixmatch+sam", "fixmatch+iam-s", "fixmatch+entmin"])
def test_every_pass_holds_all_three_views(method, monkeypatch):
    step, (batch,) = make_step(*tiny("ssl", method))
    runs = record_calls(monkeypatch, Network, "run")
    step(batch, 0)
    assert runs
    assert all(torch.equal(images, torch.cat(batch.labeled + batch.weak + batch.strong)) for (_, images, *_), _ in runs)


def test_a_subsample_keeps_the_mix_of_views(monkeypatch):
    step, (batch,) = make_step(*tiny("ssl", "fixmatch+iam", "iam.subsample=2"))
    runs, whole = record_calls(monkeypatch, Network, "run"), torch.cat(batch.labeled + batch.weak + batch.strong)
    step(batch, 0)
    torch.testing.assert_close([images for (_, images, *_), _ in runs], [whole[::2]] * 3 + [whole])


def test_without_batch_statistics_the_weak_views_get_no_backward_pass(monkeypatch):
    step, (batch,) = make_step(*tiny("ssl", "fixmatch", PLAIN))
    runs = record_calls(monkeypatch, Network, "run")
    step(batch, 0)
    assert [(len(logits), logits.requires_grad) for _, (logits,) in runs] == [(12, False), (12, True)]


@pytest.mark.parametrize("keys", ["precision=fp32", "precision=bf16 iam.rho=0.001", "iam.subsample=2 iam.carry=true"])
def test_with_no_weight_iam_is_exactly_fixmatch(keys, monkeypatch):
    monkeypatch.setattr(stepping, "MEASURE_EVERY", (2, 2))
    ours, batches = make_step(*tiny("ssl", "fixmatch+iam", "iam.beta=0", *keys.split()), count=3)
    plain, _ = make_step(*tiny("ssl", "fixmatch", f"precision={ours.settings.precision}"))
    for index, batch in enumerate(batches):
        ours(batch, index), plain(batch, index)
    assert same_bits(snapshot(ours.network.model), snapshot(plain.network.model))
    assert ours.meter.read()["inconsistency/S"] > 0


@pytest.mark.parametrize(("method", "largest"), [("fixmatch+iam", 0.005), ("iam", None)])
def test_the_default_weight_is_lowered_only_beside_an_unlabeled_loss(method, largest):
    step, (batch,) = make_step(*tiny("ssl", method, "iam.rho=2"))
    step(batch, 0)
    logged = step.meter.read()
    assert logged["inconsistency/S"] > 0.05
    assert logged["loss/iam"] == pytest.approx(largest or logged["inconsistency/S"])


def test_each_terms_gradient_norm_is_logged_now_and_then(monkeypatch):
    monkeypatch.setattr(stepping, "MEASURE_EVERY", (2, 2))
    step, (batch,) = make_step(*tiny("ssl", "fixmatch+iam", "model.name=cnn-2", "iam.beta=5"))
    gradients_of(step, batch, 0)
    assert "gradient_norm/iam" not in step.meter.read()
    whole, logged = gradients_of(step, batch, 1).model, step.meter.read()

    def gradient(term):
        model = step.network.model
        labeled, weak, strong = model(torch.cat(batch.labeled + batch.weak + batch.strong)).split([4, 8, 8])
        confidence, guesses = weak.detach().softmax(1).max(1)
        unlabeled = (cross_entropy(strong, guesses, reduction="none") * (confidence >= 0.16)).mean()
        pieces = torch.autograd.grad(unlabeled if term else cross_entropy(labeled, batch.labels), model.parameters())
        return step.network.flatten(pieces)

    expected = {"labeled": gradient(0), "unlabeled": gradient(1), "iam": whole - gradient(0) - gradient(1)}
    for name, own in expected.items():
        assert logged[f"gradient_norm/{name}"] == pytest.approx(own.norm().item(), rel=1e-3)
        assert own.norm() > 1e-3
    assert logged["pseudo_labels/threshold"] == pytest.approx(0.16)


class PiModel(AuxiliaryLoss):
    needs_strong_views = True

    def goal(self, batch, clean, context):
        torch.testing.assert_close(clean.constant, context.network.model(torch.cat(batch.labeled + batch.weak)))
        other = context.forward(batch.strong).logits
        return Goal(batch.weak, lambda logits: {"pi": (logits - other).square().mean()})


def test_a_users_loss_gets_unblended_views_and_may_keep_a_graph_of_its_own(monkeypatch):
    monkeypatch.setattr(stepping, "MEASURE_EVERY", (1, 1))
    step, (batch,) = make_step(*tiny("ssl", "remixmatch+pi", f"parts.pi={__name__}:PiModel", PLAIN))
    step(batch, 0)
    measured = {name for name in step.meter.read() if name.startswith("gradient_norm")}
    assert measured == {"gradient_norm/labeled", "gradient_norm/unlabeled"}


class WithFeatures(FreeMatch):
    needs_features = True


def test_features_are_never_taken_for_logits(refusal, tmp_path):
    arguments = tiny("ssl", "mine", f"parts.mine={__name__}:WithFeatures")
    assert "would take the features for logits" in refusal("train", *arguments, "--out", tmp_path)
    batch = Batch([], torch.tensor([0]), [], [], torch.arange(0))
    assert supervised(torch.tensor([[0.0, 0, 9]]), batch, context_for(2))["labeled"] == pytest.approx(math.log(2))


@pytest.mark.slow
def test_a_strong_penalty_collapses_two_passes_only_if_their_views_differ_and_never_one_pass(tmp_path):
    names = [
        "Two passes, and a strong penalty",
        "The same, with views that look alike",
        "One pass, and the strong penalty",
    ]
    split, alike, one = (collapse.train(collapse.VARIANTS[name], 0, tmp_path / name) for name in names)
    largest = [run.history[-1]["pseudo_labels/largest_class"] for run in (split, alike, one)]
    assert largest[0] > 0.4 > 0.3 > max(largest[1:])
    assert split.accuracy + 0.15 < min(alike.accuracy, one.accuracy)
