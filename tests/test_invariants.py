"""What must hold for every combination of parts, in both trainers, on a model with BatchNorm and dropout."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowland.common.assembly import assemble
from lowland.common.data.shelf import UNKNOWN
from lowland.common.network import Network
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


class Case:
    catalogs = {}  # noqa: RUF012

    def __init__(self, task, method, *overrides):
        self.task, self.method, self.overrides = task, method, overrides

    def trainer(self, *overrides, method=None):
        trainer = make_trainer(
            *tiny(self.task, method or self.method, *(() if method else self.overrides), *overrides),
            catalog=self.catalogs.get(self.task),
        )
        self.catalogs[self.task] = trainer.catalog
        return trainer

    def start(self, *overrides, method=None):
        step, batches = assemble(self.trainer(*overrides, method=method), CPU)
        return step, next(batches.load(range(1), CPU, workers=0))


CASES = [(task, method) for task in TRAINERS for method in every_method()]
CASES += [(task, "fixmatch+iam+sft", *CHEAP) for task in TRAINERS]


@pytest.fixture(params=CASES, ids="/".join)
def case(request):
    return Case(*request.param)


def test_a_gradient_leaves_the_weights_alone(case):
    step, batch = case.start()
    weights = list(step.network.weights.values())
    before = [(weight.clone(), weight._version) for weight in weights]
    assert step.gradient(batch, 0)[0].any()
    for weight, (value, version) in zip(weights, before, strict=True):
        assert torch.equal(weight, value)
        assert weight._version == version
        assert weight.grad is None


def test_radius_zero_gives_no_inconsistency_and_the_plain_gradient(case):
    parts = parts_of(case.method)
    step, batch = case.start(*(f"{name}.rho=0" for name in parts if "rho" in PARTS[name].model_fields))
    plain, _ = case.start(method=parts[0])
    gradient = step.gradient(batch, 0)[0]
    assert step.meter.read().get("inconsistency/S", 0) == 0
    torch.testing.assert_close(gradient, plain.gradient(batch, 0)[0], atol=1e-6, rtol=0)


def test_only_unperturbed_passes_move_the_statistics_and_each_only_once(case, monkeypatch):
    step, batch = case.start()
    run, moved_by = Network.run, []

    def watched(network, images, offset, *rest):
        before = snapshot(network.model)
        logits = run(network, images, offset, *rest)
        if network is step.network and not same_bits(before, snapshot(network.model)):
            assert offset is None
            moved_by.append(images.sum().item())
        return logits

    monkeypatch.setattr(Network, "run", watched)
    step(batch, 0)
    assert 1 <= len(moved_by) == len(set(moved_by)) <= 2


def test_a_zero_gradient_gives_no_nan(case):
    step, batch = case.start()
    step.network.model.register_forward_hook(lambda module, images, logits: logits * 0)
    step(batch, 0)
    assert not step.diverged()
    assert all(weight.isfinite().all() for weight in step.network.weights.values())


def test_the_objective_looks_at_a_batch_once(case, monkeypatch):
    step, batch = case.start()
    objective, goals = type(step.method.objective), []
    goal = objective.goal
    monkeypatch.setattr(objective, "goal", lambda *arguments: goals.append(goal(*arguments)) or goals[-1])
    step(batch, 0)
    assert len(goals) == 1
    logits = torch.randn(sum(map(len, goals[0].views)), 10)
    first = goals[0].terms(logits)
    goals[0].terms(-logits)
    assert same_bits(first, goals[0].terms(logits))


def test_delicate_arithmetic_is_fp32_and_nothing_is_read_back(case):
    step, batch = case.start("precision=bf16")
    with Operations() as operations:
        step(batch, 0)
    assert (aten.convolution, [torch.bfloat16] * 3) in operations.seen
    assert {dtype for operation, dtypes in operations.seen if operation in DELICATE for dtype in dtypes} == {
        torch.float32
    }
    assert not HOST_READS & {operation for operation, _ in operations.seen}


def test_a_batch_depends_on_its_step_alone(case):
    def tensors(batch):
        return dict(enumerate([*batch.labeled, batch.labels, *batch.weak, *batch.strong]))

    fresh, used = (assemble(case.trainer(), CPU)[1] for _ in range(2))
    others = [used[step] for step in (9, 0, 3)]
    assert same_bits(tensors(fresh[5]), tensors(used[5]))
    assert not same_bits(tensors(fresh[5]), tensors(others[0]))


def test_hidden_labels_and_test_images_change_no_weight(case):
    def trained(trainer):
        step, batches = assemble(trainer, CPU)
        for index, batch in enumerate(batches.load(range(2), CPU, workers=0)):
            step(batch, index)
        return snapshot(step.network.model)

    honest, blind = case.trainer(), case.trainer()
    split, labels = blind.split, blind.catalog.labels.copy()
    labels[:] = UNKNOWN
    labels[split.labeled] = blind.catalog.labels[split.labeled]
    forbidden = {*split.test, *split.oracle, *split.val}

    class Guarded:
        def open(self, row, at_least=None):
            assert row not in forbidden
            return honest.catalog.images.open(row, at_least)

    blind.catalog = replace(blind.catalog, labels=labels, images=Guarded())
    assert same_bits(trained(honest), trained(blind))
