"""What must hold for every method, in both tasks, on a model with BatchNorm and dropout.

1. Computing a gradient leaves the weights bit for bit as they were.
2. A perturbed pass sees the same rows and dropout masks as the clean one, and works on copies of the buffers. So at
   radius 0, S is 0 and a rule gives the plain gradient. A zero gradient gives a zero perturbation, never NaN. A segment
   that the model checkpoints runs again with the weights of its pass.
3. Only the clean pass and the objective's move BatchNorm's statistics, each at most once, and unperturbed.
4. A part looks at a batch, and moves its state, once, however often the loss is evaluated.
5. Norms, log-softmax and KL are computed in at least fp32.
6. A batch and its augmentation depend on the seed, the step and the position in the batch alone.
7. No hidden label and no test image influences training or the default selection. Test images may set the temperature,
   which changes no predicted class.
8. The step reads nothing back from the device. A loss that is not finite sets a flag there, which is read when logging
   or saving.
9. The supervised term counts once, however many losses stack.
10. A static step's replay equals its eager run (`tests/common/test_capture.py`).
11. A step frees its batch when it ends, without the garbage collector (`tests/test_devices.py`).
"""

from collections import Counter
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lowland.common.methods.closure import LossClosure
from lowland.common.objective import Loss
from lowland.common.part import KINDS, STACKING
from lowland.common.part_runner import PartRunner
from lowland.data.images import UNKNOWN
from lowland.run.experiment import Experiment
from lowland.run.recipes import load_recipe
from lowland.run.registry import PARTS, TASKS
from lowland.run.stages.train import trial_step
from tests.combinations import kindwise_methods, pairwise_methods, parts_in, product_methods, slots
from tests.helpers import (
    CHEAP,
    CPU,
    gradients_of,
    make_experiment,
    record_calls,
    same_bits,
    snapshot,
    tiny,
)
from tests.recorder import reads_the_device

aten = torch.ops.aten
DELICATE = {aten._log_softmax, aten._softmax, aten.exp, aten.sqrt, aten.linalg_vector_norm}


class Operations(TorchDispatchMode):
    """Records every operation with the types of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen, self.reads = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.reads += [operation] * reads_the_device(operation, arguments)
        self.seen.append((operation.overloadpacket, [a.dtype for a in arguments if isinstance(a, torch.Tensor)]))
        return operation(*arguments, **(keywords or {}))


SMALL = {"ssl": ["data.val=0.05"], "domaingen": ["data.test_domain=[30,45,60,75]", "data.unlabeled_ratio=1"]}
RADII = ("rho", "gamma", "sigma", "r")
NO_PERTURBATION = {"sagm": ["sagm.alpha=0"], "ivon": ["ivon.sample_size=1e30"], "sde": ["batch_size=20"]}


# Forward and backward passes in a step that is logged, with a refiner's network counted as the model is.
PASSES = {
    (1, 1): "erm simclr rsc eqrm groupdro mixup coral mmd irm vrex dann cdann fishr selfreg logitadjust sde swad "
    "wiseft coral+mmd+irm+vrex+dann+cdann+fishr+selfreg fixmatch flexmatch freematch softmatch uda adamatch "
    "simmatch finessl debiaspl fixmatch+coral",
    (2, 1): "mixmatch remixmatch miro vgd ivon sma fixmatch+vgd",
    (2, 2): "sam asam fishersam sagm gsam looksam andmask",  # the last for each of two domains, on half the images
    (3, 2): "pseudolabel meanteacher flatmatch fixmatch+sam groupdro+sam rsc+sam fishr+sam",
    (3, 3): "simclr+iam fixmatch+iam",
    (4, 2): "iam-s fixmatch+iam-s pseudolabel+debiaspl",
    (4, 4): "gam fad iam iam-s+iam",
    (4, 3): "remixmatch+iam",
    (5, 3): "pseudolabel+flatmatch",
    (5, 4): "vat fixmatch+gam pseudolabel+sam",
    (7, 5): "sft",
    (10, 8): "fixmatch+iam+sft",
}
# The same for each part with iam, when there are no unlabeled images.
PASSES_WITH_IAM = {
    (3, 3): "erm rsc eqrm groupdro irm vrex fishr logitadjust swad wiseft",
    (4, 3): "sma",
    (4, 4): "coral mmd mixup dann cdann selfreg vgd ivon sde",
    (5, 4): "miro",
    (5, 5): "andmask sam asam fishersam sagm gsam looksam",
    (7, 7): "gam fad",
    (10, 8): "sft",
}


def by_method(table):
    return {method: passes for passes, methods in table.items() for method in methods.split()}


def passes_in(operations):
    done = Counter(operation for operation, _ in operations)  # each network has one convolution
    return done[aten.convolution], done[aten.convolution_backward]


def cases():
    """All that combines without domains also does with them, and the step is the same."""
    for method, passes in by_method(PASSES).items():
        if not parts_in("ssl", method) or method in ("sft", "fixmatch+iam+sft"):
            yield pytest.param("domaingen", method, (), passes, id=f"domaingen/{method}")
        if parts_in("ssl", method):
            passes = (5, 4) if method == "sft" else passes  # one domain has no sharpness gap
            yield pytest.param("ssl", method, (), passes, id=f"ssl/{method}")
    for method in kindwise_methods("domaingen"):
        yield pytest.param("domaingen", method, (), None, id=f"kinds/{method}")
    for task in TASKS:
        yield pytest.param(task, "fixmatch+iam+sft", CHEAP, (10, 7), id=f"{task}/cheaper forms")
        yield pytest.param(task, "iam-s", ["iam-s.subsample=2", "label_smoothing=0.1"], (5, 2), id=f"{task}/subsample")


@cache
def data_of(task):
    """The table and split, and a table that has no hidden label and refuses to show a held-out image, or to
    share the first one's cache."""
    experiment = make_experiment(*tiny(task, "erm", *SMALL[task]))
    table, split = experiment.table, experiment.split
    labels = np.full_like(table.labels, UNKNOWN)
    labels[split.labeled] = table.labels[split.labeled]
    forbidden = {*split.test, *split.oracle, *split.val}

    class Guarded:
        def open(self, row, at_least=None):
            assert row not in forbidden
            return table.images.open(row, at_least)

    return table, replace(table, labels=labels, images=Guarded(), hashes=-table.hashes), split


def start(task, method, *overrides, blind=False):
    honest, blinded, split = data_of(task)
    arguments = tiny(task, method, *SMALL[task], *overrides)
    return trial_step(Experiment(load_recipe(*arguments), blinded if blind else honest, split), CPU)


def uses_unlabeled(method):
    return any(PARTS[name].uses_unlabeled for name in parts_in("domaingen", method))


def first_batch(batches):
    return next(batches.load(range(1), CPU, workers=0))


def test_every_part_has_its_passes_counted():
    assert by_method(PASSES).keys() >= PARTS.keys()
    assert by_method(PASSES_WITH_IAM).keys() == {name for name in PARTS if not uses_unlabeled(name)}


def test_the_quick_methods_cover_every_part_and_every_pair_of_kinds():
    methods = [parts_in("domaingen", method) for method in kindwise_methods("domaingen")]
    assert set().union(*methods) == set(PARTS)
    met = {frozenset(PARTS[name].kind for name in pair) for method in methods for pair in combinations(method, 2)}
    assert met == {*map(frozenset, combinations(KINDS, 2)), *(frozenset([kind]) for kind in STACKING)}


@pytest.mark.slow
def test_the_pairwise_methods_cover_every_valid_pair_and_are_few():
    methods = [parts_in("domaingen", method) for method in pairwise_methods("domaingen")]
    for pair in combinations(PARTS, 2):
        valid = any(parts_in(task, "+".join(pair)) for task in TASKS)
        assert any(set(pair) <= method for method in methods) == valid, pair
    assert len(methods) < 1.5 * len(slots()[0]) * len(slots()[1])


@pytest.mark.slow
@pytest.mark.parametrize("share", range(8))
def test_the_invariants_for_every_pair(share, monkeypatch):
    for method in pairwise_methods("domaingen")[share::8]:
        print(method)
        test_the_invariants("domaingen", method, (), None, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("objective", slots()[0])
def test_the_invariants_for_the_full_product(task, objective, monkeypatch):
    for method in product_methods(task, objective):
        print(method)
        test_the_invariants(task, method, (), None, monkeypatch)


@pytest.mark.parametrize(("task", "method", "overrides", "passes"), list(cases()))
def test_the_invariants(task, method, overrides, passes, monkeypatch):
    step, batches = start(task, method, *overrides, "precision=bf16")
    batch = first_batch(batches)
    with (
        monkeypatch.context() as patch,
        the_weights_change_only_in_the_update(step, patch),
        only_unperturbed_passes_move_the_statistics_and_each_once(step, patch),
        each_loss_looks_at_the_batch_once(step, patch),
        delicate_arithmetic_is_fp32_and_nothing_is_read_back() as operations,
    ):
        step(batch, 0)
    if passes:
        assert passes_in(operations) == passes
    supervised = [name for name in step.meter.read() if name.startswith("loss/") and name.endswith("/labeled")]
    assert supervised == ["loss/labeled"] * step.method.objective.uses_labels

    # Without hidden labels and test images, and after another step's batch, the batch and the weights are the same.
    twin, batches = start(task, method, *overrides, "precision=bf16", blind=True)
    assert not torch.equal(batches[1].labeled[0], batches[0].labeled[0])
    twin(first_batch(batches), 0)
    assert same_bits(snapshot(step.network.model), snapshot(twin.network.model))

    a_zero_gradient_gives_no_nan(twin, batch)
    radius_zero_gives_no_inconsistency_and_the_plain_gradient(task, method, overrides, batch)


@pytest.mark.parametrize(("part", "passes"), by_method(PASSES_WITH_IAM).items())
def test_with_every_label_known_the_penalty_shares_a_pass_with_the_loss(part, passes):
    step, batches = start("domaingen", f"{part}+iam")
    batch = first_batch(batches)._replace(weak=[])
    with Operations() as operations:
        step(batch, 0)
    assert passes_in(operations.seen) == passes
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
def each_loss_looks_at_the_batch_once(step, patch):
    goals, runs = record_calls(patch, PartRunner, "goal"), record_calls(patch, LossClosure, "loss")
    yield
    losses = [name for name, part in step.method.parts.items() if isinstance(part, Loss)]
    assert sorted(runner.name for (runner, *_), _ in goals) == sorted(losses)

    (closure, outputs, *_), _ = runs[-1]
    state = deepcopy({name: dict(runner.memory) for name, runner in step.parts.items()})
    outputs = {each: [output.detach().requires_grad_() for output in own] for each, own in outputs.items()}
    first = closure.loss(outputs)
    closure.loss({each: [-output for output in own] for each, own in outputs.items()})
    assert closure.loss(outputs) == first
    assert all(same_bits(state[name], runner.memory) for name, runner in step.parts.items())


@contextmanager
def delicate_arithmetic_is_fp32_and_nothing_is_read_back():
    with Operations() as operations:
        yield operations.seen
    assert (aten.convolution, [torch.bfloat16] * 3) in operations.seen
    delicate = {dtype for operation, dtypes in operations.seen if operation in DELICATE for dtype in dtypes}
    assert delicate == {torch.float32}
    assert not operations.reads


def a_zero_gradient_gives_no_nan(step, batch):
    step.network.model.register_forward_hook(lambda module, images, logits: logits * 0)
    step(batch, 1)
    assert not step.diverged()
    assert all(weight.isfinite().all() for weight in step.network.weights.values())


def radius_zero_gives_no_inconsistency_and_the_plain_gradient(task, method, overrides, batch):
    parts = parts_in(task, method)
    losses = [name for name in parts if PARTS[name].kind in ("objective", *STACKING)]
    zeros = [f"{name}.{key}=0" for name in parts for key in RADII if key in PARTS[name].model_fields]
    step, _ = start(
        task, method, *overrides, *zeros, *(each for name in parts for each in NO_PERTURBATION.get(name, []))
    )
    plain, _ = start(task, "+".join(losses), f"label_smoothing={step.settings.label_smoothing}")
    gradient = gradients_of(step, batch).model
    assert step.meter.read().get("inconsistency/S", 0) == 0
    if "flatmatch" not in parts:  # it counts the labeled loss twice
        torch.testing.assert_close(gradient, gradients_of(plain, batch).model, atol=1e-5, rtol=0)
