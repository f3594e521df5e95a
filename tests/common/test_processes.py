"""Real processes, over gloo on this machine. Each group does many runs, because starting one takes seconds."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import lowland
from lowland.common.step import Step
from lowland.run.launch import launch
from lowland.run.registry import PARTS
from lowland.run.stages.train import trial_step
from lowland.utils.distributed import init_distributed
from tests.common.engine.test_synced_batchnorm import check_batchnorm
from tests.helpers import (
    CHEAP,
    CPU,
    PLAIN,
    free_port,
    log_of,
    make_experiment,
    record_calls,
    same_bits,
    slow_but,
    snapshot,
    tiny,
    trained_weights_of,
    weights_of,
)
from tests.inputs import domain_folders, write_images
from tests.parts import OWN
from tests.recorder import RecordedGraphs, use_recorder

SGD = (
    "steps=20",
    "optimizer.name=sgd",
    "optimizer.lr=0.05",
    "evaluate_every=20",
    "log_every=10",
    "checkpoint_every=10",
)
SAME_AS_ALONE = {
    "fixmatch+iam": tiny("ssl", "fixmatch+iam", *SGD, PLAIN, "fixmatch.threshold=0.13", "data.val=0.0125"),
    "sam": tiny("domaingen", "sam", *SGD, PLAIN),
    "fitted head": tiny("ssl", "sft", *SGD, PLAIN, "model.fit_head=true"),
    "frozen": tiny("ssl", "fixmatch", *SGD, PLAIN, "model={frozen: true, fit_head: propagate}"),
    "frozen refiner": tiny("ssl", "fixmatch+sft", *SGD, PLAIN, "sft.frozen=true", "fixmatch.threshold=0.13"),
    "lora": tiny("domaingen", "sam", *SGD, PLAIN, "model={lora: 2, fit_head: probe}"),
    "sft+iam": tiny("domaingen", "sft+iam", *SGD, PLAIN),
    "cheap forms": tiny("ssl", "fixmatch+iam+sft", *SGD, PLAIN, *CHEAP, "batch_size=8", "fixmatch.threshold=0.13"),
    "synchronized": tiny(
        "ssl", "fixmatch+iam+sft", *SGD, "model.name=tests.common.test_processes:smooth_net", "sync_batchnorm=true"
    ),
}
ALL_PARTS = tuple(PARTS | OWN)
SOME_PARTS = "flexmatch", "simmatch", "simclr", "dann", "fishr", "ivon", "swad", "sma"
ALL_REDUCES = {"erm": 1, "fixmatch+iam": 2, "fixmatch+iam iam.carry=true": 2, "sam": 2, "fixmatch+sam+iam": 4}
LOCAL = tiny("ssl", "sagm", *SGD, PLAIN, "perturbation=local")
WITH_BATCHNORM = tiny("domaingen", "fixmatch+iam+sft", "perturbation=local", "micro_batch=1", "evaluate_every=4")


def on_few_images(part, root):
    data = f"data.source={root / 'images'}", "data.test_domain=sketch", "data.labels=8", "data.val=0.2"
    return tiny("domaingen", part, *SGD, PLAIN, *data, "steps=5", "evaluate_every=3")


def smooth_net(num_classes, in_chans):
    layers = [torch.nn.Conv2d(in_chans, 4, 3, stride=2, bias=False), torch.nn.BatchNorm2d(4), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(36, num_classes))


def count_and_replay(distributed, root):
    """Each process saves what it has seen."""
    seen, short = {}, (PLAIN, "steps=6", "cuda_graph=true")
    for form in ALL_REDUCES:
        with pytest.MonkeyPatch.context() as patch:
            calls = record_calls(patch, torch.distributed, "all_reduce")
            lowland.train(*tiny("ssl", *form.split(), *short, "cuda_graph=false"), out=root / "eager" / form)
        # Evaluations add up a matrix of predicted classes and losses.
        seen[form] = sum(arguments[0].ndim < 2 for arguments, _ in calls) / 6
        with pytest.MonkeyPatch.context() as patch:
            use_recorder(patch)
            patch.setattr("lowland.common.capture.warn", pytest.fail)
            lowland.train(*tiny("ssl", *form.split(), *short), out=root / "replayed" / form)

    class FailsInOne(RecordedGraphs):
        def capture(self, work, draws):
            replay = super().capture(work, draws)
            assert distributed.rank == 0
            return replay

    with pytest.MonkeyPatch.context() as patch:
        use_recorder(patch, FailsInOne)
        patch.setattr("lowland.common.capture.warn", seen.setdefault("warnings", []).append)
        lowland.train(*tiny("ssl", "fixmatch+iam", *short), out=root / "failed")

    # Only one process overflows, and that in a gradient which is exchanged together with others.
    step, batches = trial_step(make_experiment(*tiny("ssl", "iam", PLAIN, "precision=fp16")), CPU, distributed)
    step.network.loss_scale.scale.fill_(4.0)
    before = snapshot(step.network.model)
    step.network.loss_scale.overflowed.fill_(distributed.rank == 1)
    step(next(batches.load(range(1), CPU, 0)), 0)
    seen["skipped"] = same_bits(before, snapshot(step.network.model)) and step.network.loss_scale.scale.item() == 2
    torch.save(seen, root / f"seen{distributed.rank}.pt")


def train_all(root, parts):
    for name in SAME_AS_ALONE:
        lowland.train(*SAME_AS_ALONE[name], out=root / name)
    for part in parts:
        lowland.train(*on_few_images(part, root), out=root / "parts" / part)
    lowland.train(*LOCAL, out=root / "local")
    with init_distributed() as distributed:
        check_batchnorm(distributed, CPU, torch.float32)
        count_and_replay(distributed, root)
    call = Step.__call__

    def recorded(step, batch, index):
        call(step, batch, index)
        networks = torch.nn.ModuleList([step.network.model, step.refiner.optimizer.network.model])
        torch.save(snapshot(networks), root / f"rank{distributed.rank}.pt")

    Step.__call__ = recorded
    lowland.train(*WITH_BATCHNORM, out=root / "batchnorm")


@pytest.fixture(scope="module", params=slow_but([(2, SOME_PARTS), (2, ALL_PARTS), (4, ALL_PARTS)], (2, SOME_PARTS)))
def trained(request, tmp_path_factory):
    root, (processes, parts) = tmp_path_factory.mktemp("processes"), request.param
    write_images(root / "images", domain_folders(), count=10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr("lowland.run.training.require_gpus", lambda *_: None)
        launch(partial(train_all, root, parts), processes)
    return root, processes


@pytest.mark.parametrize("name", SAME_AS_ALONE)
def test_the_result_does_not_depend_on_the_number_of_processes(name, trained, tmp_path):
    root, size = trained
    lowland.train(*SAME_AS_ALONE[name], out=tmp_path)
    found, expected = trained_weights_of(root / name), trained_weights_of(tmp_path)
    print(f"{size} processes, {name}: {max((found[key] - expected[key]).abs().max() for key in found):.1e}")
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    for ours, alone in zip(log_of(root / name), log_of(tmp_path), strict=True):
        # Each process repeats the products of weights alone, such as LoRA's, and all of a frozen refiner's head.
        repeated = 0.05 * (size - 1) if name == "frozen refiner" else 0.01
        assert ours.pop("flops") == pytest.approx(alone.pop("flops"), rel=repeated)
        assert {key: pytest.approx(value, abs=1e-4) for key, value in ours.items()} == alone
    selected = [torch.load(run / "checkpoint.pt")["selection"]["trained"] for run in (root / name, tmp_path)]
    assert same_bits(*(each["answers"] for each in selected))
    assert len(list((root / name).glob("events.*"))) == 1


@pytest.mark.parametrize("part", ALL_PARTS)
def test_nor_does_that_of_any_part(part, trained, tmp_path):
    if not (trained[0] / "parts" / part).exists():
        pytest.skip("only the slow tests train every part")
    lowland.train(*on_few_images(part, trained[0]), out=tmp_path)
    runs = trained[0] / "parts" / part, tmp_path
    last = [torch.load(run / "checkpoint.pt")["step"]["model"]["weights"] for run in runs]
    rounding = 1e-4 if part == "vat" else 1e-5  # its direction is a finite difference, which magnifies rounding
    torch.testing.assert_close(*last, atol=rounding, rtol=0)
    # A linear probe magnifies the rounding of its features.
    torch.testing.assert_close(*map(trained_weights_of, runs), atol=1e-2 if part == "simclr" else rounding, rtol=0)


def test_a_local_perturbation_for_each_process_is_one_for_each_micro_batch(trained, tmp_path):
    root, size = trained
    lowland.train(*LOCAL, f"micro_batch={4 // size}", out=tmp_path)
    torch.testing.assert_close(weights_of(root / "local"), weights_of(tmp_path), atol=1e-5, rtol=0)


def test_with_batchnorm_and_dropout_every_process_holds_the_same_model_and_refiner(trained):
    root, size = trained
    first, *others = (torch.load(root / f"rank{rank}.pt") for rank in range(size))
    assert all(same_bits(first, other) for other in others)
    assert first["0.1.running_mean"].any()


def test_a_step_makes_few_all_reduces_and_its_replay_gives_the_same_bits(trained):
    root, _ = trained
    assert {form: torch.load(root / "seen0.pt")[form] for form in ALL_REDUCES} == ALL_REDUCES
    for form in ALL_REDUCES:
        assert same_bits(weights_of(root / "eager" / form), weights_of(root / "replayed" / form))


def test_a_capture_that_fails_in_one_process_or_an_overflow_there_is_followed_by_all(trained):
    root, size = trained
    assert same_bits(weights_of(root / "eager" / "fixmatch+iam"), weights_of(root / "failed"))
    for rank in range(size):
        seen = torch.load(root / f"seen{rank}.pt")
        assert (len(seen["warnings"]), seen["skipped"]) == (1, True)


def test_a_batch_that_does_not_divide_is_refused_with_the_nearest_sizes(refusal, tmp_path):
    for command in ("train", "sweep"):
        assert "Use 15 or 18" in refusal(command, "ssl/digits", "--nproc", 3, "--out", tmp_path / "run")


@pytest.mark.slow
def test_bad_input_in_several_processes_is_one_message(refusal, tmp_path):
    assert "only 4,000" in refusal("train", "ssl/digits", "data.labels=5000", "--nproc", 2, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_torchrun_nodes_with_no_common_disk_finish_a_run(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    nodes = [
        subprocess.Popen(
            [
                *torchrun,
                f"--node-rank={node}",
                "-m",
                "lowland",
                "train",
                *SAME_AS_ALONE["sam"],
                f"--out={tmp_path}/{node}",
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for node in range(2)
    ]
    assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    assert not (tmp_path / "1").exists()
    lowland.train(*SAME_AS_ALONE["sam"], out=tmp_path / "alone")
    torch.testing.assert_close(weights_of(tmp_path / "0"), weights_of(tmp_path / "alone"), atol=1e-5, rtol=0)
