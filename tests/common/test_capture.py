"""The static step, recorded and replayed on the CPU, and what happens when that goes wrong."""

import io

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import lowland
from lowland.common.capture import CapturedStep
from lowland.common.context import Memory
from lowland.common.objective import AuxiliaryLoss, Goal
from lowland.common.step import Step
from lowland.run.recipes import load_recipe
from lowland.run.registry import PARTS
from lowland.run.stages.train import trial_step
from lowland.utils.messages import InputError
from tests.common.test_invariants import Operations
from tests.helpers import (
    CHEAP,
    CPU,
    PLAIN,
    log_of,
    make_experiment,
    make_step,
    record_calls,
    same_bits,
    tiny,
    weights_of,
)
from tests.recorder import RecordedGraphs, use_recorder

STEPS = "steps=20", "log_every=3", "evaluate_every=20", "optimizer.warmup=3"
TWO_DOMAINS = "data.test_domain=[30,45,60,75]"
CASES = [("domaingen", name, (TWO_DOMAINS,)) for name in PARTS if name not in ("irm", "mixup")] + [
    ("domaingen", "mixup+irm", ("irm.from_step=7",)),
    ("domaingen", "sft", ("sft.train_on=one", "sft.every=2", "data.test_domain=[45,60,75]")),
    ("domaingen", "vrex+ivon+reversal+drift", ("vrex.from_step=7", TWO_DOMAINS)),
    ("domaingen", "sft", ("sft.frozen=true", PLAIN, TWO_DOMAINS)),
    ("ssl", "fixmatch+iam", ()),
    ("ssl", "remixmatch+iam", ("optimizer.name=muon", "optimizer.head_only=5", "data.strong_labeled=true")),
    ("ssl", "iam", ("iam.halve_rho_at=0.4",)),
    ("ssl", "sam+iam", ("iam.rho=auto", "iam.carry=true")),
    ("ssl", "fixmatch+iam+sft", CHEAP),
    ("ssl", "fixmatch+iam", ("iam.carry=true", "precision=bf16", "optimizer.name=adamw")),
    ("ssl", "freematch+iam-s+iam", ("iam.steps=2", "iam-s.steps=2", "iam.subsample=2", "iam-s.subsample=2")),
    ("ssl", "softmatch+sagm+iam", ("micro_batch=2", "perturbation=local", "label_smoothing=0.1")),
    ("ssl", "flexmatch+sam", ("precision=fp16", "optimizer.clip=1")),
    ("ssl", "vgd+teacher+prior+bank+nudge", ("vgd.degrees=5",)),
    ("ssl", "swa+l2", ()),
]


@pytest.fixture(autouse=True)
def recorder(monkeypatch):
    use_recorder(monkeypatch)


def saved(step):
    file = io.BytesIO()
    torch.save(step.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


def assert_same_state(first, second):
    for (name, ours), theirs in zip(first.tensors().items(), second.tensors().values(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=name)


@pytest.mark.parametrize(("task", "method", "overrides"), CASES, ids=lambda value: "".join(value))
def test_a_replay_equals_the_eager_step_across_phases_and_a_resume(task, method, overrides, monkeypatch):
    monkeypatch.setattr("lowland.common.capture.warn", pytest.fail)
    experiment = make_experiment(*tiny(task, method, *STEPS, *overrides))
    (eager, batches), (step, _) = trial_step(experiment, CPU), trial_step(experiment, CPU)
    captured, replays = CapturedStep(step), record_calls(monkeypatch, CapturedStep, "_replay")
    for index, batch in enumerate(batches.load(range(20), CPU, workers=0)):
        if index == 11:
            state, (step, _) = saved(step), trial_step(experiment, CPU)
            step.load_state_dict(state)
            captured = CapturedStep(step)
        eager(batch, index)
        captured(batch, index)
        assert_same_state(step, eager)
        if index % 3 == 2:
            assert step.meter.read() == eager.meter.read()
    assert len(replays) >= (4 if "sft.train_on=one" in overrides else 12)
    assert not step.diverged()


def test_whole_runs_are_the_same_and_most_of_their_steps_are_replays(tmp_path, monkeypatch):
    arguments = tiny("ssl", "fixmatch+iam+swad", *STEPS, "swad.every=4", "model.name=cnn-2")
    lowland.train(*arguments, "cuda_graph=false", out=tmp_path / "eager")
    runs = record_calls(monkeypatch, Step, "run")
    lowland.train(*arguments, out=tmp_path / "graph")
    assert len(runs) == 4  # the first step, and then two to compare with and the capture
    assert same_bits(weights_of(tmp_path / "eager"), weights_of(tmp_path / "graph"))
    assert log_of(tmp_path / "eager") == log_of(tmp_path / "graph")
    assert "cuda_graph: true" in (tmp_path / "graph/config.yaml").read_text()


class WrongSeeds(RecordedGraphs):
    def capture(self, work, draws):
        replay = super().capture(work, draws)
        return lambda step: replay(0)


class NoReplay(RecordedGraphs):
    def capture(self, work, draws):
        return lambda step: None


class Garbage(RecordedGraphs):
    def capture(self, work, draws):
        def replay(step):
            for tensor in (tensor for tensors in self.step.tensors().values() for tensor in tensors):
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

        return replay


class BreaksOff(RecordedGraphs):
    def capture(self, work, draws):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Memory, "keep_addresses", lambda _: 1 / 0)
            return super().capture(work, draws)


@pytest.mark.parametrize(
    ("graphs", "message"),
    [(WrongSeeds, "differed"), (NoReplay, "differed"), (Garbage, "differed"), (BreaksOff, "division by zero")],
)
def test_a_wrong_replay_or_a_failed_capture_gives_one_warning_and_the_eager_run(
    graphs, message, cli, tmp_path, monkeypatch
):
    arguments = tiny("ssl", "freematch+iam-s+sft", "steps=8", "log_every=2")
    cli("train", *arguments, "cuda_graph=false", "--out", tmp_path / "eager")
    use_recorder(monkeypatch, graphs)
    start = CapturedStep.__init__
    monkeypatch.setattr(graphs, "step", None, raising=False)
    monkeypatch.setattr(CapturedStep, "__init__", lambda new, step: setattr(graphs, "step", step) or start(new, step))
    printed = cli("train", *arguments, "cuda_graph=true", "--out", tmp_path / "graph").err
    assert printed.count("goes on without it") == printed.count(message) == 1
    assert same_bits(weights_of(tmp_path / "eager"), weights_of(tmp_path / "graph"))
    assert log_of(tmp_path / "eager") == log_of(tmp_path / "graph")


def test_kernels_that_round_differently_each_time_raise_no_alarm(monkeypatch):
    monkeypatch.setattr("lowland.common.capture.warn", pytest.fail)
    step, batches = make_step(*tiny("ssl", "fixmatch+iam", "optimizer.name=adam"), count=3)
    jitter = torch.Generator().manual_seed(0)
    step.network.model[0].register_forward_hook(
        lambda _, __, out: out + 1e-6 * torch.randn(out.shape, generator=jitter)
    )
    captured = CapturedStep(step)
    for index, batch in enumerate(batches):
        captured(batch, index)
    assert captured.replays


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda logits: logits.sum().item(), "reads the device"),
        (lambda logits: logits[0].tolist()[0], "reads the device"),
        (lambda logits: logits[logits > 0].sum(), "reads the device"),
        (lambda logits: torch.tensor([1.0]).sum(), "copies from the host"),
    ],
)
def test_the_recorder_refuses_what_a_capture_would(slip, message, cli, tmp_path, monkeypatch):
    class Slip(AuxiliaryLoss):
        static = True

        def goal(self, batch, clean, context):
            return Goal(batch.labeled, lambda logits: {"slip": logits.mean() * slip(logits)})

    monkeypatch.setitem(PARTS, "slip", Slip)
    assert message in cli("train", *tiny("ssl", "slip", "cuda_graph=true"), "--out", tmp_path).err


def test_a_static_part_cannot_read_the_step_and_its_heir_is_not_static(cli, refusal, tmp_path, monkeypatch):
    class Ramp(AuxiliaryLoss):
        static = True

        def goal(self, batch, clean, context):
            return Goal(batch.labeled, lambda logits: {"ramp": context.step * logits.mean()})

    monkeypatch.setitem(PARTS, "ramp", Ramp)
    monkeypatch.setitem(PARTS, "heir", type("Heir", (Ramp,), {"__module__": __name__}))
    assert "reads context.step" in refusal("train", *tiny("ssl", "ramp"), "--out", tmp_path / "ramp")
    printed = cli("train", *tiny("ssl", "heir"), "--out", tmp_path / "heir").err
    assert printed.count("not a CUDA graph, because heir does not declare static") == 1
    with pytest.raises(InputError, match="and heir does not"):
        load_recipe(*tiny("ssl", "heir", "cuda_graph=true"))


def test_auto_says_why_it_leaves_a_users_model_eager_but_a_cpu_speaks_only_if_asked(cli, tmp_path, monkeypatch):
    assert "may branch in Python" in cli("train", *tiny("ssl", "erm"), "--out", tmp_path / "own").err
    monkeypatch.setattr(RecordedGraphs, "supports", lambda device: False)
    assert "CUDA" not in cli("train", *tiny("ssl", "erm"), "--out", tmp_path / "auto").err
    assert "no CUDA device" in cli("train", *tiny("ssl", "erm", "cuda_graph=true"), "--out", tmp_path / "true").err


def test_memory_keeps_its_addresses_when_entries_trade_places():
    memory = Memory(CPU)
    memory.update(first=torch.zeros(2), second=torch.ones(2))
    memory.keep_addresses()
    first, second = memory.values()
    memory.update(first=second, second=first[:])
    memory.keep_addresses()
    assert [*map(id, memory.values()), first.tolist(), second.tolist()] == [id(first), id(second), [1, 1], [0, 0]]
    memory["first"] = torch.zeros(3)
    with pytest.raises(InputError, match="must keep its shape"):
        memory.keep_addresses()


def test_around_its_replay_a_step_of_cifar_10_dispatches_few_operations_data_included(monkeypatch):
    class Unseen(RecordedGraphs):
        def capture(self, work, draws):
            replay = super().capture(work, draws)

            def unseen(step):
                with _disable_current_modes():
                    replay(step) if step < 2 else None  # which is enough to pass the check

            return unseen

    use_recorder(monkeypatch, Unseen)
    step, batches = trial_step(
        make_experiment("ssl/cifar10", "data.source=digits", "model.name=cnn-1", "compile=false"), CPU
    )
    captured, loaded = CapturedStep(step), enumerate(batches.load(range(200), CPU, workers=0))
    for _, (index, batch) in zip(range(63), loaded, strict=False):
        captured(batch, index)
    with Operations() as operations:
        for _, (index, batch) in zip(range(64), loaded, strict=False):
            captured(batch, index)
    assert captured.replays
    assert len(operations.seen) / 64 < 60


def test_a_graph_is_checked_only_on_a_step_that_moves_the_weights():
    step, batches = make_step(*tiny("ssl", "erm", "precision=fp16"), count=3)
    captured = CapturedStep(step)
    for index, scale in enumerate([1.0, 2.0**40, 1.0]):  # the second step overflows
        step.network.loss_scale.scale.fill_(scale)
        captured(batches[index], index)
        assert bool(captured.replays) == (index == 2)


def test_a_dry_run_times_the_graph(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("lowland.commands.sweep.estimate.TIMED_SECONDS", 0)
    runs = record_calls(monkeypatch, Step, "run")
    replays = record_calls(monkeypatch, CapturedStep, "_replay")
    cli("sweep", *tiny("ssl", "erm", "model.name=cnn-2"), "--dry-run", "--out", tmp_path)
    assert (len(runs), len(replays) > 20) == (4, True)


@pytest.mark.parametrize("has_room", [True, False])
def test_the_terms_gradients_are_measured_in_a_graph_of_their_own_only_if_it_fits(has_room, monkeypatch):
    monkeypatch.setattr("lowland.common.step.MEASURE_EVERY", (4, 4))
    monkeypatch.setattr(RecordedGraphs, "has_room", lambda _: has_room)
    step, batches = make_step(*tiny("ssl", "fixmatch+iam", *STEPS), count=12)
    captured = CapturedStep(step)
    for index, batch in enumerate(batches):
        step.meter.read()
        captured(batch, index)
    assert ("gradient_norm/iam" in step.meter.read(), len(captured.replays)) == (has_room, 1 + has_room)
