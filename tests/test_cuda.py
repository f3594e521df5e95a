import gc
import subprocess
import sys

import pytest
import torch

import lowland
from lowland.run.registry import PARTS
from lowland.run.stages.train import trial_step
from lowland.utils.distributed import SINGLE_PROCESS
from scripts import gpu_check
from tests.common.engine.test_synced_batchnorm import check_batchnorm
from tests.helpers import (
    CHEAP,
    PLAIN,
    fail_before,
    free_port,
    gradients_of,
    make_experiment,
    make_step,
    same_bits,
    snapshot,
    tiny,
    weights_of,
)
from tests.parts import OWN

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)
EVERYTHING = "fixmatch+iam+sft"
CASES = [("domaingen", name, ()) for name in PARTS | OWN] + [("ssl", EVERYTHING, ()), ("ssl", EVERYTHING, CHEAP)]
CASES += [("ssl", "vgd", ["vgd.degrees=5"])]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("task", "method", "overrides"), CASES)
def test_a_step_and_its_batch_never_wait_for_the_device(task, method, overrides, precision):
    step, batches = trial_step(make_experiment(*tiny(task, method, *overrides, f"precision={precision}")), GPU)
    loaded = batches.load(range(20), GPU, workers=0)
    step(next(loaded), 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for index, batch in enumerate(loaded, 1):
            step(batch, index)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not step.diverged()


@pytest.mark.parametrize(("precision", "compiled"), [("fp32", False), ("bf16", False), ("fp16", False), ("fp32", True)])
def test_dropout_masks_are_replayed(precision, compiled):
    arguments = tiny("ssl", "iam", "iam.rho=0", f"precision={precision}", f"compile={compiled}")
    step, (batch,) = make_step(*arguments, device=GPU)
    step(batch, 0)
    assert step.meter.read()["inconsistency/S"] == pytest.approx(0, abs=1e-7 if compiled else 0)


@pytest.mark.parametrize("run", [*gpu_check.COMPARED, f"{gpu_check.COMPARED[0]} compile=true"])
def test_a_graph_follows_the_eager_step(run):
    assert gpu_check.against_eager(run).startswith("ok")


def test_a_failed_capture_leaves_the_device_usable():
    assert gpu_check.against_eager(gpu_check.COMPARED[0], spoil=True).startswith("ok")


def test_the_views_are_the_cpus():
    arguments = tiny("ssl", "fixmatch", "data.image_size=32", "batch_size=64")
    here, there = (make_step(*arguments, device=device)[1][0].strong[0].cpu() for device in (GPU, torch.device("cpu")))
    assert ((here - there).abs() > 0.01).float().mean() < 1e-3


def test_a_run_is_tracked_and_measured(cli, tmp_path):
    assert (
        "left a measure out"
        not in cli("train", *tiny("domaingen", "sft", "track_curvature=true"), "--out", tmp_path).err
    )
    assert "kipped" not in cli("measure", tmp_path, "--trust-code", "--pictures", tmp_path / "pictures").out


def test_the_gradient_is_the_cpus():
    def gradient(device):
        step, (batch,) = make_step(*tiny("ssl", "fixmatch+sam", "model.name=wrn-10-1"), device=device)
        return gradients_of(step, batch).model.cpu()

    assert torch.cosine_similarity(gradient(GPU), gradient(torch.device("cpu")), dim=0) > 0.99


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_an_fp16_overflow_skips_the_update_and_training_goes_on(optimizer):
    arguments = tiny("ssl", EVERYTHING, "precision=fp16", "model.freeze_batchnorm=true", f"optimizer.name={optimizer}")
    step, (batch,) = make_step(*arguments, device=GPU)
    before = snapshot(step.network.model)
    step.network.loss_scale.scale.fill_(2.0**24)
    step(batch, 0)
    assert same_bits(before, snapshot(step.network.model))
    for _ in range(14):
        step(batch, 1)
    assert not same_bits(before, snapshot(step.network.model))
    assert not step.diverged()


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("task", ["ssl", "domaingen"])
def test_both_trainers_learn_and_resume(task, precision, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    arguments = (
        f"{task}/digits",
        "steps=100",
        f"method={EVERYTHING}",
        f"precision={precision}",
        "data.labels=100",
        "workers=2",
    )
    result = lowland.train(*arguments, out=tmp_path / "whole")
    assert result.accuracy > 0.5
    assert torch.cuda.get_device_name() in result.hardware
    with monkeypatch.context() as patch:
        fail_before(95, KeyboardInterrupt(), patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*arguments, "checkpoint_every=90", out=tmp_path / "broken")
    lowland.train(*arguments, out=tmp_path / "broken")
    torch.testing.assert_close(weights_of(tmp_path / "broken"), weights_of(tmp_path / "whole"), atol=1e-4, rtol=0)


def test_nccl_gives_the_result_of_one_process(tmp_path):
    """On two GPUs where there are two. With one, the collectives still run."""
    arguments = tiny("domaingen", EVERYTHING, PLAIN, "optimizer.name=sgd", "evaluate_every=4", "cuda_graph=true")
    lowland.train(*arguments, out=tmp_path / "alone")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [*torchrun, f"--nproc-per-node={min(2, torch.cuda.device_count())}", "-m", "lowland", "train", *arguments]
    subprocess.run([*command, "micro_batch=1", "--out", tmp_path / "launched"], check=True, timeout=300)
    torch.testing.assert_close(weights_of(tmp_path / "launched"), weights_of(tmp_path / "alone"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_synchronized_batchnorm_is_cudnns(dtype):
    check_batchnorm(SINGLE_PROCESS, GPU, dtype)


def test_micro_batches_need_less_memory_and_running_out_suggests_them(cli, tmp_path):
    arguments = ("train", *tiny("ssl", "fixmatch+iam", "model.name=wrn-28-2", "data.image_size=32", "batch_size=128"))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2.0**31 / torch.cuda.get_device_properties(GPU).total_memory)
    try:
        assert "With cuda_graph=false or micro_batch=64" in cli(*arguments, "--out", tmp_path, code=1).err
        gc.collect()
        cli(*arguments, "micro_batch=16", "--out", tmp_path)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
