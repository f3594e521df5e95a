"""No part, recipe or command mixes devices, and the `device` key chooses one."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import lowland
from lowland.common.methods.rules.sam import Sam
from lowland.heads import graph, linear
from lowland.run.catalog import bundled
from lowland.run.registry import PARTS
from lowland.utils import distributed
from lowland.utils.hardware import best_device
from lowland.utils.messages import InputError, LostProcess
from tests.helpers import CHEAP, CPU, fail_before, make_step, slow_but, tiny
from tests.inputs import domain_folders, write_images
from tests.pretended_gpu import GPU, Mismatch


def task_of(name):
    return "domaingen" if PARTS[name].compares_domains or name == "sft" else "ssl"


def keys_of(name):
    return tiny(task_of(name), name, *["model.fit_head=probe"] * (name == "wiseft"))


@pytest.mark.parametrize(
    "mix",
    [
        lambda there: there + torch.ones(3),
        lambda there: there.numpy(),
        lambda there: np.asarray(there),
        lambda there: torch.ones(3)[there.long()],
        lambda there: there.__setitem__(torch.tensor([0]), torch.ones(1)),
        lambda there: torch.randn(3, device=there.device, generator=torch.Generator()),
        lambda there: torch.nn.Linear(3, 2)(there),
    ],
)
def test_the_pretended_gpu_catches_each_kind_of_mismatch(mix, gpu):
    there = torch.ones(3).to(GPU)
    assert (there * torch.tensor(2.0))[torch.tensor([0])].device == GPU
    assert (there.cpu() + torch.ones(3)).device == CPU
    with pytest.raises(Mismatch):
        mix(there)


def test_and_one_that_is_planted_in_a_part(gpu, monkeypatch, tmp_path):
    gradient = Sam.gradient
    monkeypatch.setattr(Sam, "gradient", lambda *given: (found := gradient(*given)) + torch.zeros(len(found)))
    with pytest.raises(Mismatch, match="both devices"):
        lowland.train(*tiny("ssl", "sam"), out=tmp_path)


@pytest.mark.parametrize("name", PARTS)
def test_a_part_keeps_to_its_device_and_frees_each_batch_without_the_collector(name, gpu):
    step, batches = make_step(*keys_of(name), device=GPU, count=3)
    gc.disable()
    try:
        for index in range(3):
            batch = torch.utils._pytree.tree_map_only(Tensor, torch.clone, batches[index])
            images = [weakref.ref(view) for view in tree_leaves((batch.labeled, batch.weak, batch.strong))]
            step(batch, index)
            del batch
            assert not any(each() is not None for each in images)
    finally:
        gc.enable()
    assert step.network.device == GPU
    assert step.meter.read()["loss/total"] > -100


@pytest.mark.parametrize(
    "keys",
    [
        tiny("ssl", "fixmatch+iam+sft", *CHEAP, "micro_batch=2", "data.val=0.05"),
        tiny("domaingen", "fixmatch+coral+swad", "data.adapt=true", "data.views=device"),
        tiny("ssl", "simclr", "data.labels=200"),
        tiny("ssl", "iam", "track_curvature=true"),
    ],
    ids=["micro-batches", "domains", "simclr", "curvature"],
)
def test_a_run_stops_and_goes_on(keys, gpu, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*keys, out=tmp_path)
    assert lowland.train(*keys, out=tmp_path).hardware == "a pretended GPU"


OWN_IMAGES = [name for name in bundled() if "dinov2" in name or name.endswith("/images")]


@pytest.mark.parametrize("name", slow_but(OWN_IMAGES, "ssl/dinov2", "domaingen/images"))
def test_a_recipe_and_each_command_on_its_run(name, gpu, backbone, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    photos = write_images(tmp_path / "photos", ["cat", "dog"] if name.startswith("ssl") else domain_folders(), 16)
    steps = [] if name.endswith("dinov2") else ["steps=2", "batch_size=4", "compile=false"]
    keys = name, f"data.source={photos}", *backbone, *steps, "data.labels=12", "data.split_seed=0"
    keys += ("data.test_domain=art",) * name.startswith("domaingen")
    commands = [
        ("sweep", *keys, "--dry-run"),
        ("train", *keys, "--out", "runs/a"),
        ("train", *keys, "seed=1", "--out", "runs/b"),
        ("evaluate", "runs/a", "--html", "page.html"),
        ("predict", "runs/a", photos, "--accuracy", 0.6),
        ("suggest", "runs/a", "--count", 2),
        ("suggest", *keys, "--count", 2),
        ("soup", "runs", "--out", "soup"),
        ("measure", "runs/a", "--images", 4, "--probes", 2, "--only", "local_inconsistency,sharpness_gap"),
    ]
    monkeypatch.setattr("lowland.commands.sweep.estimate.TIMED_SECONDS", 0)
    for command in commands:
        before = gpu.operations
        cli(*command)
        assert gpu.operations > before, command
    before = gpu.operations
    cli("train", *keys, "device=cpu", "--out", "runs/c")
    cli("evaluate", "runs/a", "device=cpu"), cli("predict", "runs/a", photos, "--device", "cpu")
    assert gpu.operations == before


def test_a_large_pool(gpu, monkeypatch):
    monkeypatch.setattr(graph, "MOST_SEARCHED_EXACTLY", 100)
    features, labels = torch.randn(1100, 8).to(GPU), torch.tensor([0, 1] + [-1] * 1098).to(GPU)
    assert linear.propagated_head(features, graph.Pool.of(features, 2), labels, 2).weight.isfinite().all()


@pytest.fixture
def cards(monkeypatch):
    """A card that torch has kernels for, and an older one."""
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_arch_list": lambda: ["sm_75", "sm_90", "sm_100", "compute_120"],
        "get_device_capability": [(8, 6), (6, 1)].__getitem__,
        "get_device_name": ["RTX 3090", "GTX 1080"].__getitem__,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return lambda current: monkeypatch.setattr(torch.cuda, "current_device", lambda: current)


def test_auto_passes_over_a_card_that_is_too_old_and_says_so(cards, capsys):
    cards(0)
    assert (best_device(), best_device("cuda"), best_device("cpu")) == (GPU, GPU, CPU)
    cards(1)
    assert (best_device(), best_device("cuda:0")) == (CPU, GPU)
    assert "as old as GTX 1080" in capsys.readouterr().err
    for asked, said in (("cuda", "as old as"), ("cuda:2", "the last GPU here is cuda:1"), ("gpu", "auto, cpu, cuda")):
        with pytest.raises(InputError, match=said):
            best_device(asked)


def test_a_gpu_that_is_not_there_is_refused(monkeypatch, refusal, tmp_path):
    monkeypatch.setattr("lowland.utils.hardware.best_device", best_device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "finds no CUDA GPU" in refusal("train", *tiny("ssl", "erm", "device=cuda"), "--out", tmp_path / "run")
    assert "is one GPU" in refusal(
        "train", *tiny("ssl", "erm", "device=cuda:1"), "--nproc", 2, "--out", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("fault", "raised"), [(RuntimeError, LostProcess), (torch.OutOfMemoryError,) * 2])
def test_only_another_fault_than_a_full_gpu_is_blamed_on_another_process(fault, raised):
    with pytest.raises(raised), distributed._watching_peers():
        raise fault("in a collective")
