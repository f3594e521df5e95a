"""What each `auto` becomes only on a GPU or a large machine, forced on the CPU, alone and on two processes."""

import pickle
from functools import partial
from typing import get_args

import pytest
import torch

import lowland
from lowland.common.capture import CudaGraphs
from lowland.common.run_settings import RunSettings
from lowland.data.preprocessing import Preprocessing
from lowland.run.launch import launch
from lowland.run.recipes.keys import leaves
from lowland.run.stages.train import trial_step
from lowland.utils.distributed import init_distributed
from tests.helpers import CPU, batches_for, log_of, make_experiment, same_bits, tiny, weights_of
from tests.inputs import domain_folders, write_images
from tests.recorder import RecordedGraphs, use_recorder

LARGE = {"workers": 2, "precision": "bf16", "compile": True, "cuda_graph": True}
# How far each may move the weights, as a share of how far training moves them. A run that learns nothing is at 1.
TOLERANCE = {"workers": 0, "precision": 0.15, "compile": 0.005, "cuda_graph": 0}
# Synchronized statistics are other ones, so all runs have them. test_processes.py holds them to those of one process.
SHORT = "steps=2", "batch_size=16", "sync_batchnorm=true", "optimizer.name=sgd", "optimizer.lr=0.01"
SHORT += "data.labels=8", "data.layout=domain/class"
# Workers make the views of all but the first and the third. They also load the test images of "large images".
RUNS = {
    "ssl": tiny("ssl", "fixmatch+iam", *SHORT),
    "domaingen": tiny("domaingen", "sft", *SHORT, "data.test_domain=sketch"),
    "device": tiny("domaingen", "fixmatch", *SHORT, "data.test_domain=sketch", "data.views=device"),
    "simclr": tiny("ssl", "simclr", *SHORT),
    "augment": tiny("ssl", "fixmatch", *SHORT, "data.augment=[HorizontalFlip]"),
    "large images": tiny("ssl", "erm", *SHORT, "data.image_size=96", "data.test=0.9"),
    "frozen": tiny("ssl", "erm", *SHORT, "model.freeze_batchnorm=true"),
}
CASES = [
    *[("ssl", (key,)) for key in LARGE],
    *[(run, ("workers",)) for run in ("domaingen", "device", "simclr", "augment", "large images")],
    ("frozen", tuple(LARGE)),
    ("domaingen", tuple(LARGE)),
]


def train_all(root, backend):
    compile, source = torch.compile, f"data.source={root / 'images'}"
    with pytest.MonkeyPatch.context() as patch:
        if backend:  # it traces as much, but generates no code
            patch.setattr("torch.compile", lambda function, options, **rest: compile(function, backend=backend, **rest))
        patch.setattr("lowland.common.engine.compilation.warn", pytest.fail)
        for run, keys in [*((run, ()) for run in RUNS), *CASES]:
            forced = [f"{key}={LARGE[key]}" for key in keys]
            # The recorder would run compiled code eagerly, so it takes the graph's place only by itself.
            use_recorder(patch, RecordedGraphs if keys == ("cuda_graph",) else CudaGraphs)
            lowland.train(*RUNS[run], source, *forced, out=root / "+".join((run, *keys)))
    # Where workers are spawned, as on macOS, they get the loader through a pickle.
    with init_distributed() as distributed:
        for gpu in (False, True):
            experiment = make_experiment(*RUNS["domaingen"], source)
            pickle.dumps(batches_for(experiment, Preprocessing(8, (0.5,), (0.5,)), distributed, gpu).view_loader)


@pytest.fixture(
    scope="module",
    params=[(1, "aot_eager"), *(pytest.param((2, each), marks=pytest.mark.slow) for each in ("aot_eager", None))],
    ids=["alone", "two", "inductor"],
)
def runs(request, tmp_path_factory):
    root, (processes, backend) = tmp_path_factory.mktemp("auto"), request.param
    write_images(root / "images", domain_folders(), count=50)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr("lowland.utils.hardware.best_device", lambda *_: CPU)
        patch.setattr("lowland.run.training.require_gpus", lambda *_: None)
        work = partial(train_all, root, backend)
        launch(work, processes) if processes > 1 else work()
    return root


def test_every_key_that_takes_auto_is_forced():
    fields = leaves(RunSettings)
    assert {*LARGE, "sync_batchnorm", "data.views", "data.flip", "data.no_label", "data.resize", "model.fit_head"} == {
        key for key, field in fields if "auto" in str(get_args(field.annotation))
    }


def distance(first, second, names):
    return sum((first[name] - second[name]).double().square().sum() for name in names) ** 0.5


@pytest.mark.parametrize(("run", "keys"), CASES, ids=str)
def test_a_large_machines_choice_gives_the_same_run(run, keys, runs):
    forced, plain = runs / "+".join((run, *keys)), runs / run
    assert log_of(forced)[-1].keys() == log_of(plain)[-1].keys()
    found, expected = weights_of(forced), weights_of(plain)
    tolerance = max(TOLERANCE[key] for key in keys)
    if tolerance == 0:
        assert same_bits(found, expected)
        return
    model = trial_step(make_experiment(*RUNS[run], f"data.source={runs / 'images'}"), CPU)[0].network.model
    start = model.state_dict()
    # Apart, since BatchNorm's statistics move much further than the weights.
    weights = dict(model.named_parameters())
    statistics = [name for name, buffer in model.named_buffers() if buffer.is_floating_point()]
    for names in (weights, statistics):
        assert distance(found, expected, names) <= tolerance * distance(start, expected, names)
    if "precision" in keys:
        assert not same_bits(found, expected)
