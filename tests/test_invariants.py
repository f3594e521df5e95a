"""What must hold for every combination of parts, in both trainers, on a model with BatchNorm and dropout."""

from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lowland.common.data.sources.base import UNKNOWN
from lowland.common.training.build import build_step
from lowland.registry import PARTS, TRAINERS, parts_of
from tests.helpers import CHEAP, CPU, every_method, make_trainer, same_bits, snapshot, tiny

aten = torch.ops.aten
HOST_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
DELICATE = {aten._log_softmax, aten._softmax, aten.exp, aten.sqrt, aten.linalg_vector_norm}


class Operations(TorchDispatchMode):
    """Records every operation with the types of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket is aten.index and any(
            i is not None and i.dtype == torch.bool for i in arguments[1]
        ):
            self.seen.append((aten.nonzero, []))
        self.seen.append((operation.overloadpacket, [a.dtype for a in arguments if isinstance(a, torch.Tensor)]))
        return operation(*arguments, **(keywords or {}))


SMALL = {"ssl": ["data.val=0.05"], "domaingen": ["data.test_domain=[30,45,60,75]", "data.unlabeled_ratio=1"]}
RADII = ("rho", "gamma", "sigma")
NO_OFFSET = {"sagm": ["sagm.alpha=0"], "ivon": ["ivon.sample_size=1e30"], "sde": ["batch_size=20"]}


def cases():
    """swad only watches the weights, so with more than one other part it is left to the slow tests."""
    for task in TRAINERS:
        for method in every_method(task):
            marks = [pytest.mark.slow] * ("swad" in method and method.count("+") > 1)
            yield pytest.param(task, method, (), marks=marks, id=f"{task}/{method}")
        yield pytest.param(task, "fixmatch+iam+sft", CHEAP, id=f"{task}/cheaper forms")
        yield pytest.param(task, "iam-s", ["iam-s.subsample=2", "label_smoothing=0.1"], id=f"{task}/subsample")


@cache
def data_of(task):
    """The catalog and split, and a catalog that has no hidden label and refuses to show a held-out image."""
    trainer = make_trainer(*tiny(task, "erm", *SMALL[task]))
    catalog, split = trainer.catalog, trainer.split
    labels = np.full_like(catalog.labels, UNKNOWN)
    labels[split.labeled] = catalog.labels[split.labeled]
    forbidden = {*split.test, *split.oracle, *split.val}

    class Guarded:
        def open(self, row, at_least=None):
            assert row not in forbidden
            return catalog.images.open(row, at_least)

    return catalog, replace(catalog, labels=labels, images=Guarded()), split


def start(task, method, *overrides, blind=False):
    honest, blinded, split = data_of(task)
    arguments = tiny(task, method, *SMALL[task], *overrides)
    return build_step(make_trainer(*arguments, catalog=blinded if blind else honest, split=split), CPU)


def first_batch(batches):
    return next(batches.load(range(1), CPU, workers=0))


@pytest.mark.parametrize(("task", "method", "overrides"), list(cases()))
def test_the_invariants(task, method, overrides, monkeypatch):
    step, batches = start(task, method, *overrides, "precision=bf16")
    batch = first_batch(batches)
    with (
        monkeypatch.context() as patch,
        the_weights_change_only_in_the_update(step, patch),
        only_unperturbed_passes_move_the_statistics_and_each_once(step, patch),
        the_objective_looks_at_the_batch_once(step, patch),
        delicate_arithmetic_is_fp32_and_nothing_is_read_back(),
    ):
        step(batch, 0)

    # Without hidden labels and test images, and after another step's batch, the batch and the weights are the same.
    twin, batches = start(task, method, *overrides, "precision=bf16", blind=True)
    assert not torch.equal(batches[1].labeled[0], batches[0].labeled[0])
    twin(first_batch(batches), 0)
    assert same_bits(snapshot(step.network.model), snapshot(twin.network.model))

    a_zero_gradient_gives_no_nan(twin, batch)
    radius_zero_gives_no_inconsistency_and_the_plain_gradient(task, method, overrides, batch)


@pytest.mark.parametrize("part", [name for name in PARTS if name != "iam" and not PARTS[name].uses_unlabeled])
def test_with_every_label_known_the_penalty_shares_a_pass_with_the_loss(part):
    step, batches = start("domaingen", f"{part}+iam")
    batch = first_batch(batches)._replace(weak=[])
    step(batch, 0)
    radius_zero_gives_no_inconsistency_and_the_plain_gradient("domaingen", f"{part}+iam", (), batch)


@contextmanager
def the_weights_change_only_in_the_update(step, patch):
    weights, update, gradients = list(step.network.weights.values()), step.optimizer.step, []
    before = [(weight.clone(), weight._version) for weight in weights]

    def checked(gradient, *rest):
        with _disable_current_modes():
            for weight, (value, version) in zip(weights, before, strict=True):
                assert torch.equal(weight, value)
                assert (weight._version, weight.grad) == (version, None)
        gradients.append(gradient)
        return update(gradient, *rest)

    patch.setattr(step.optimizer, "step", checked)
    yield
    assert [gradient.any() for gradient in gradients] == [True]


@contextmanager
def only_unperturbed_passes_move_the_statistics_and_each_once(step, patch):
    run, moved_by, statistics = step.network.run, [], step.network.model[1].running_mean

    def watched(images, perturbation, *rest):
        before = statistics.clone()
        logits = run(images, perturbation, *rest)
        with _disable_current_modes():
            if not torch.equal(before, statistics):
                assert perturbation is None
                moved_by.append(images.sum().item())
        return logits

    patch.setattr(step.network, "run", watched)
    yield
    assert 1 <= len(moved_by) == len(set(moved_by)) <= 2


@contextmanager
def the_objective_looks_at_the_batch_once(step, patch):
    objective, goals = type(step.method.objective), []
    goal = objective.goal
    patch.setattr(objective, "goal", lambda *arguments: goals.append(goal(*arguments)) or goals[-1])
    yield
    assert len(goals) == 1
    state = deepcopy(dict(step.memories["objective"]))
    outputs = torch.randn(sum(map(len, goals[0].views)), 10 + 5 * objective.needs_features)
    first = goals[0].terms(outputs)
    goals[0].terms(-outputs)
    assert same_bits(first, goals[0].terms(outputs))
    assert same_bits(state, step.memories["objective"])


@contextmanager
def delicate_arithmetic_is_fp32_and_nothing_is_read_back():
    with Operations() as operations:
        yield
    assert (aten.convolution, [torch.bfloat16] * 3) in operations.seen
    delicate = {dtype for operation, dtypes in operations.seen if operation in DELICATE for dtype in dtypes}
    assert delicate == {torch.float32}
    assert not HOST_READS & {operation for operation, _ in operations.seen}


def a_zero_gradient_gives_no_nan(step, batch):
    step.network.model.register_forward_hook(lambda module, images, logits: logits * 0)
    step(batch, 1)
    assert not step.diverged()
    assert all(weight.isfinite().all() for weight in step.network.weights.values())


def radius_zero_gives_no_inconsistency_and_the_plain_gradient(task, method, overrides, batch):
    parts = parts_of(method)
    zeros = [f"{name}.{key}=0" for name in parts for key in RADII if key in PARTS[name].model_fields]
    step, _ = start(task, method, *overrides, *zeros, *(each for name in parts for each in NO_OFFSET.get(name, [])))
    plain, _ = start(task, parts[0], f"label_smoothing={step.settings.label_smoothing}")
    gradient = step.gradient(batch, 0)[0]
    assert step.meter.read().get("inconsistency/S", 0) == 0
    torch.testing.assert_close(gradient, plain.gradient(batch, 0)[0], atol=1e-5, rtol=0)
