"""What a part can do, each against the same step written out plainly on copies of the model."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils import parameters_to_vector

import lowland
from lowland.common.methods.kinds import Rule
from lowland.common.objective import AuxiliaryLoss, Goal
from lowland.run.recipes import load_recipe
from lowland.run.registry import PARTS
from lowland.utils.messages import InputError
from tests.domaingen.test_objectives import coral
from tests.helpers import (
    PLAIN,
    fail_before,
    flat_gradient,
    gradients_of,
    log_of,
    make_step,
    moved,
    same_bits,
    snapshot,
    tiny,
    trained_weights_of,
    weights_of,
)

TWO_DOMAINS = "data.test_domain=[30,45,60,75]"
SGD = "optimizer.name=sgd", "optimizer.lr=0.2", "optimizer.momentum=0", "optimizer.weight_decay=0"


def in_place_net(num_classes, in_chans):
    return nn.Sequential(nn.Conv2d(in_chans, 2, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(72, num_classes))


def start(method, *overrides, task="domaingen", count=1):
    step, batches = make_step(*tiny(task, method, PLAIN, *[TWO_DOMAINS] * (task != "ssl"), *overrides), count=count)
    return step, step.network.model, *batches


def supervised(model, batch):
    return cross_entropy(model(torch.cat(batch.labeled)), batch.labels)


def assert_gradient(step, batch, expected, index=0):
    torch.testing.assert_close(gradients_of(step, batch, index).model, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("pieces", ["", "micro_batch=2"])
@pytest.mark.parametrize("rule", ["", "+sam"])
def test_losses_stack_with_one_supervised_term_and_a_rule_sees_their_sum(rule, pieces):
    step, model, batch = start(
        f"fixmatch+coral+vrex+entmin{rule}", "fixmatch.threshold=0", "coral.weight=30", *pieces.split()
    )
    weak, strong = torch.cat(batch.weak), torch.cat(batch.strong)

    def gradient(at):
        by_domain = torch.stack(
            [cross_entropy(at(x), y) for x, y in zip(batch.labeled, batch.labels.chunk(2), strict=True)]
        )
        loss = by_domain.mean() + cross_entropy(at(strong), model(weak).argmax(1)) + by_domain.var(correction=0)
        loss += 30 * coral(*map(at[:-1], batch.labeled)) + 0.3 * torch.special.entr(at(weak).softmax(1)).sum(1).mean()
        return flat_gradient(loss, at)

    expected = gradient(model)
    assert_gradient(step, batch, gradient(moved(model, 0.05 * expected / expected.norm())) if rule else expected)
    names = ["labeled", "unlabeled", "coral/penalty", "vrex/penalty", "entmin/penalty", "total"]
    assert [name for name in step.meter.read() if name.startswith("loss/")] == [f"loss/{name}" for name in names]


def test_a_local_perturbation_takes_in_each_micro_batchs_share_of_every_pass_and_layer():
    step, model, batch = start("bank+entmin+sam", "micro_batch=2", "perturbation=local", task="ssl")

    def gradient(at, images, labels, weak):
        entropy = torch.special.entr(at(weak).softmax(1)).sum(1).mean()
        return flat_gradient(cross_entropy(at(images), labels) + at[:-1](images).square().mean() + 0.3 * entropy, at)

    pieces = zip(batch.labeled[0].chunk(2), batch.labels.chunk(2), batch.weak[0].chunk(2), strict=True)
    each = [gradient(moved(model, 0.05 * normalize(gradient(model, *piece), dim=0)), *piece) for piece in pieces]
    assert_gradient(step, batch, sum(each) / 2)


def test_with_no_unlabeled_images_a_loss_of_them_gets_no_rows_and_a_warning(capsys):
    step, model, batch = start("entmin", "data.labels=null")
    for _ in range(2):
        assert_gradient(step, batch, flat_gradient(supervised(model, batch), model))
    assert capsys.readouterr().err.count("entmin has no images") == 1


def test_a_view_that_is_named_twice_gets_two_dropout_masks(monkeypatch):
    class RDrop(AuxiliaryLoss):
        def goal(self, batch, clean, context):
            context.meter.add("mine/number", 0.5)
            return Goal(batch.labeled * 2, lambda logits: {"gap": torch.dist(*logits.chunk(2))})

    monkeypatch.setitem(PARTS, "rdrop", RDrop)
    step, (batch,) = make_step(*tiny("ssl", "rdrop"))
    step(batch, 0)
    metrics = step.meter.read()
    assert metrics["loss/gap"] > 0.01
    assert metrics["mine/number"] == 0.5


def test_what_a_rule_returns_is_left_as_it_is_and_its_memory_may_hold_numbers(monkeypatch):
    class Keeps(Rule):
        def gradient(self, closure, ctx):
            ctx.memory["gradient"] = closure.gradient()
            ctx.memory.update(copy=ctx.memory["gradient"].clone(), count=1)
            return ctx.memory["gradient"]

    monkeypatch.setitem(PARTS, "keeps", Keeps)
    step, _, batch = start("keeps+decay", "optimizer.clip=0.01")
    step(batch, 0)
    step.load_state_dict(step.state_dict())
    assert torch.equal(step.parts["keeps"].memory["gradient"], step.parts["keeps"].memory["copy"])


def test_a_teacher_and_the_first_weights_have_the_fitted_head(tmp_path, monkeypatch):
    def stop(step, *_):
        steps.append(step)
        raise KeyboardInterrupt

    steps = []
    monkeypatch.setattr("lowland.common.step.Step.__call__", stop)
    with pytest.raises(KeyboardInterrupt):
        lowland.train(*tiny("ssl", "teacher+drift", PLAIN, "model.fit_head=probe"), out=tmp_path)
    network, unfitted = steps[0].network, make_step(*tiny("ssl", "erm", PLAIN))[0].network
    assert not torch.equal(network.weights["4.weight"], unfitted.weights["4.weight"])
    assert all(same_bits(network.other_weights[name], network.weights) for name in ("ema", "initial"))


@pytest.mark.parametrize("objective", ["erm", "fixmatch"])
def test_shifts_add_up_and_reach_each_kind_of_view(objective):
    second = "parts.second=tests.parts:Prior", "second.tau=8"
    step, model, batch = start(f"{objective}+prior+second", *second, *["fixmatch.threshold=0"] * (objective != "erm"))
    shift = 10 * (0.05 + 0.5 * model(torch.cat(batch.labeled + batch.weak)).detach().softmax(1).mean(0)).log()
    loss = cross_entropy(model(torch.cat(batch.labeled)) + shift, batch.labels)
    if objective == "fixmatch":
        guesses = (model(torch.cat(batch.weak)) - shift).argmax(1)
        assert not torch.equal(guesses, model(torch.cat(batch.weak)).argmax(1))
        loss += cross_entropy(model(torch.cat(batch.strong)) + 2 * shift, guesses)
    assert_gradient(step, batch, flat_gradient(loss, model))


@pytest.mark.parametrize("rule", ["", "+sam"])
def test_a_module_has_its_own_rate_is_never_perturbed_and_moves_its_statistics_once(rule):
    step, model, batch = start(f"reversal{rule}", *SGD, "reversal.dropout=0")
    owned = step.modules["reversal"].network.model
    before, domains = parameters_to_vector(owned.parameters()).detach(), torch.arange(2).repeat_interleave(4)

    def gradients(at):
        module = deepcopy(owned)
        loss = cross_entropy(module(at[:-1](torch.cat(batch.labeled))), domains)
        of_module = parameters_to_vector(torch.autograd.grad(loss, list(module.parameters()), retain_graph=True))
        return flat_gradient(supervised(at, batch) - loss / 4, at), of_module, module

    of_model, of_module, module = gradients(model)
    if rule:
        of_model, of_module, module = gradients(moved(model, 0.05 * of_model / of_model.norm()))
    expected = parameters_to_vector(model.parameters()).detach() - 0.2 * of_model
    step(batch, 0)
    torch.testing.assert_close(parameters_to_vector(model.parameters()), expected)
    torch.testing.assert_close(parameters_to_vector(owned.parameters()), before - 2 * 0.2 * of_module)
    torch.testing.assert_close(dict(owned.named_buffers()), dict(module.named_buffers()))


def test_a_teacher_is_the_moving_average_and_gets_no_gradient():
    step, model, first, batch = start("teacher", *SGD, count=2)
    step(first, 0)
    targets = step.average.model(torch.cat(batch.weak)).softmax(1).detach()
    assert (targets - model(torch.cat(batch.weak)).softmax(1)).abs().max() > 1e-3
    loss = supervised(model, batch) + 10 * (model(torch.cat(batch.strong)).softmax(1) - targets).square().mean()
    assert_gradient(step, batch, flat_gradient(loss, model), 1)


@pytest.mark.parametrize("layer", ["0", "1"])
def test_a_layer_is_read_at_the_first_weights_too_and_before_a_relu_overwrites_it(layer):
    step, model, first, batch = start(
        "drift", *SGD, f"model.name={__name__}:in_place_net", f"drift.layer='{layer}'", count=2
    )
    initial, images, end = deepcopy(model), torch.cat(batch.labeled), int(layer) + 1
    step(first, 0)
    module = step.modules["drift"].network.model
    drift = module(model[:end](images).movedim(1, -1)) - initial[:end](images).detach().movedim(1, -1)
    assert_gradient(step, batch, flat_gradient(supervised(model, batch) + drift.square().mean(), model), 1)


@pytest.mark.parametrize("pieces", ["", "micro_batch=2"])
def test_the_gradient_by_the_images(pieces):
    step, model, batch = start("nudge", *pieces.split())
    images = torch.cat(batch.weak).requires_grad_()
    targets = model(images).argmax(1)
    (slope,) = torch.autograd.grad(cross_entropy(model(images), targets), images)
    harder = images.detach() + slope / slope.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    assert_gradient(step, batch, flat_gradient(supervised(model, batch) + cross_entropy(model(harder), targets), model))


def test_a_memory_bank_is_indexed_by_the_labeled_rows():
    step, model, batch = start("bank")
    gradients_of(step, batch)
    bank = step.parts["bank"].memory["bank"]
    torch.testing.assert_close(bank[batch.labeled_rows], model[:-1](torch.cat(batch.labeled)))
    assert torch.equal(step.monitor.hidden_labels[batch.labeled_rows], batch.labels)


def test_a_rule_takes_several_gradients_and_one_term_beside_a_users_penalty():
    step, model, batch = start("entmin+labeled-sam+decay", task="ssl")

    def whole(at):
        entropy = torch.special.entr(at(batch.weak[0]).softmax(1)).sum(1).mean()
        return flat_gradient(supervised(at, batch) + 0.3 * entropy, at)

    there = moved(model, 0.1 * normalize(flat_gradient(supervised(model, batch), model), dim=0))
    penalty = flat_gradient(0.5 * model(torch.cat(batch.labeled + batch.weak)).square().mean(), model)
    assert_gradient(step, batch, (whole(model) + whole(there)) / 2 + penalty)


def test_modules_memories_and_first_weights_resume_to_the_same_bits_and_are_not_exported(tmp_path, monkeypatch):
    lowland.train(*tiny("domaingen", "erm", "seed=1", "data.split_seed=0"), out=tmp_path / "source")
    arguments = tiny(
        "domaingen", "reversal+drift+bank+prior+irm+sam", f"model.start_from={tmp_path / 'source'}", "steps=6"
    )
    lowland.train(*arguments, out=tmp_path / "whole")
    with monkeypatch.context() as patch:
        fail_before(5, KeyboardInterrupt, patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*arguments, out=tmp_path / "resumed")
    (tmp_path / "source").rename(tmp_path / "gone")
    with monkeypatch.context() as patch:
        patch.setattr("tests.parts.Drift.build", lambda *_: (nn.Linear(3, 3), 1.0))
        with pytest.raises(InputError, match="does not fit the model and the parts"):
            lowland.train(*arguments, out=tmp_path / "resumed")
    lowland.train(*arguments, out=tmp_path / "resumed")
    assert same_bits(weights_of(tmp_path / "whole"), weights_of(tmp_path / "resumed"))
    assert log_of(tmp_path / "whole") == log_of(tmp_path / "resumed")
    assert weights_of(tmp_path / "whole").keys() == weights_of(tmp_path / "gone").keys()


def test_a_checkpoint_holds_frozen_weights_once_also_after_a_resume(tmp_path, monkeypatch):
    def same_start(*_):
        torch.manual_seed(0)
        return build(*_)

    build = lowland.run.stages.backbone.build_backbone
    monkeypatch.setattr("lowland.run.stages.backbone.build_backbone", same_start)  # as pretrained ones have
    arguments = tiny("ssl", "sft+drift", "model.name=cnn-4", "model.freeze_share=0.5", "data.val=0.05", "steps=3")
    with monkeypatch.context() as patch:
        fail_before(2, KeyboardInterrupt, patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*arguments, out=tmp_path)
    states = [torch.load(tmp_path / "checkpoint.pt")]
    monkeypatch.setattr("lowland.run.selection.mean_accuracy", lambda _: 0.5)  # keeps the first selected
    lowland.train(*arguments, out=tmp_path)
    for state in (*states, torch.load(tmp_path / "checkpoint.pt")):
        step = state["step"]
        copies = (
            step["model"]["weights"],
            step["average"],
            step["refiner"]["weights"],
            state["selection"]["trained"]["weights"],
        )
        assert [len({copy[name].data_ptr() for copy in copies}) for name in ("4.weight", "21.weight")] == [1, 4]
        assert "4.weight" not in step["initial"]


def test_a_users_average_is_the_runs_result(tmp_path, monkeypatch):
    step, model, *batches = start("swa", count=4)
    states = [step(batch, index) or snapshot(model) for index, batch in enumerate(batches)]
    assert lowland.train(*tiny("domaingen", "swa", PLAIN, TWO_DOMAINS), out=tmp_path).selection == "swa"
    torch.testing.assert_close(
        trained_weights_of(tmp_path), {key: sum(each[key] for each in states) / 4 for key in states[0]}
    )


@pytest.mark.parametrize(
    ("task", "method", "overrides", "message"),
    [
        ("ssl", "teacher", ["ema=null"], "Set ema=0.999"),
        ("ssl", "teacher+swad", [], "Drop the averaging part"),
        ("ssl", "reversal", [], "task=ssl has none"),
        ("ssl", "simclr+entmin", [], "entmin needs labels"),
        ("domaingen", "mixup+prior", [], "mixup takes no logit adjustment"),
        ("domaingen", "coral+sde", [], "sde needs a loss for each image"),
        ("domaingen", "coral+coral", [], "names coral twice"),
        ("domaingen", "sam+labeled-sam", [], "has one rule"),
    ],
)
def test_a_need_that_is_not_met_is_refused_before_any_data_is_read(task, method, overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe(*tiny(task, method, *overrides)).require_no_objection()


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        (lambda batch, context: Goal(batch.labeled, lambda logits: {"each": logits.sum(1)}), "must be scalar tensors"),
        (lambda batch, context: Goal(batch.labeled, lambda logits: logits.sum()), "must be scalar tensors by name"),
        (lambda batch, context: Goal(batch.labeled[0], dict), "takes lists"),
        (lambda batch, context: Goal(batch.labeled, dict, layers="layer3"), "takes lists"),
        (lambda batch, context: Goal(batch.labeled, dict, layers=["head"]), "layer 'head', which the model lacks"),
        (lambda batch, context: context.forward(batch.labeled, "ema").constant, "must declare them in needs_weights"),
    ],
)
def test_a_slip_in_a_part_is_named(goal, message, monkeypatch, refusal, tmp_path):
    class Slip(AuxiliaryLoss):
        def goal(self, batch, clean, context):
            return goal(batch, context)

    monkeypatch.setitem(PARTS, "slip", Slip)
    assert message in refusal("train", *tiny("ssl", "slip"), "--out", tmp_path)
