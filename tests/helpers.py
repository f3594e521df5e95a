"""Small models, data and runs for the tests."""

import csv
import json
import socket
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lowland.commands.inference.classifier import load_as_trained
from lowland.common.context import Context, Counts, Memory
from lowland.common.methods.inconsistency import PerturbationSearch
from lowland.common.step import Step
from lowland.data.reading import read_table
from lowland.data.settings import DataSettings
from lowland.models.build import Blueprint, build_backbone
from lowland.models.settings import ModelSettings
from lowland.run.experiment import draw_experiment
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import load_recipe
from lowland.run.registry import PARTS
from lowland.run.stages.train import trial_step
from lowland.utils.distributed import SINGLE_PROCESS
from tests.parts import OWN

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CPU = torch.device("cpu")
PLAIN = "model.name=tests.helpers:plain_net"
CHEAP = ("iam.carry=true", "iam.subsample=2", "sft.every=2", "sft.model=tests.helpers:plain_net")
TINY = (
    "steps=4",
    "batch_size=4",
    "log_every=1",
    "evaluate_every=2",
    "checkpoint_every=2",
    "precision=fp32",
    "workers=0",
    "data.image_size=8",
    "data.unlabeled_ratio=2",
    "model.name=tests.helpers:noisy_net",
)
# What lets a part show all that it does within a few steps.
AT_ONCE = {
    "fixmatch": ["fixmatch.threshold=0.16"],
    "flexmatch": ["flexmatch.threshold=0.14"],
    "freematch": ["freematch.momentum=0.5"],
    "softmatch": ["softmatch.momentum=0.5"],
    "pseudolabel": ["pseudolabel.threshold=0.14"],
    "meanteacher": ["ema=0.9"],
    "uda": ["uda.threshold=0.14", "uda.tsa=linear"],
    "adamatch": ["adamatch.momentum=0.5"],
    "simmatch": ["simmatch.threshold=0.12", "simmatch.from_step=2", "simmatch.align_over=3"],
    "finessl": ["finessl.threshold=0.14"],
    "debiaspl": ["debiaspl.momentum=0.5"],
    "dann": ["dann.width=8"],
    "cdann": ["cdann.width=8"],
    "fishr": ["fishr.from_step=2"],
    "eqrm": ["eqrm.from_step=2", "eqrm.lr_factor=0.5"],
    "looksam": ["looksam.every=3"],
    "sma": ["sma.from_step=1"],
    "irm": ["irm.from_step=2", "irm.weight=3"],
    "vrex": ["vrex.from_step=2"],
    "ivon": ["ivon.sample_size=1000", "ivon.beta2=0.999"],
    "teacher": ["ema=0.9"],
    "swad": ["swad.opens_after=1", "data.val=0.05"],
}


def noisy_net(num_classes, in_chans):
    """It has all that makes two passes differ: BatchNorm, dropout and drop-path."""
    from torchvision.ops import StochasticDepth

    return nn.Sequential(
        nn.Conv2d(in_chans, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        StochasticDepth(0.2, "row"),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(64, num_classes),
    )


def plain_net(num_classes, in_chans):
    """Each image's logits depend on that image alone."""
    return nn.Sequential(
        nn.Conv2d(in_chans, 4, 3, padding=1),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(64, num_classes),
    )


def tiny(task, method, *overrides):
    """The arguments of a run that takes a moment, in which some pseudo-labels are accepted and some not."""
    few_labels = ["data.labels=20"] + ["data.test_domain=75"] * (task == "domaingen")
    named = [*method.split("+"), getattr(PARTS.get(method), "implies", None)]
    own = [override for name in named for override in AT_ONCE.get(name, [])]
    own += [f"parts.{name}=tests.parts:{OWN[name].__name__}" for name in method.split("+") if name in OWN]
    return f"{task}/digits", *TINY, f"method={method}", *few_labels, *own, *overrides


def slow_but(cases, *quick):
    """Marks all cases as slow but the `quick` ones."""
    return [pytest.param(case, marks=[] if case in quick else [pytest.mark.slow]) for case in cases]


def context_for(classes, step=0, memory=None, labeled=1, unlabeled=1):
    counts, scalars = Counts(classes, labeled, unlabeled, unlabeled), {"step": torch.tensor([step])}
    return Context(step, step, Memory(CPU) if memory is None else memory, counts, scalars=scalars)


def make_experiment(*arguments, table=None):
    return draw_experiment(load_recipe(*arguments), table)


def batches_for(experiment, preprocessing, distributed=SINGLE_PROCESS, gpu=False):
    return experiment.trainer.batches(experiment.trainer.view_loader(preprocessing, distributed, gpu))


def backbone_of(classes, size, **settings):
    return build_backbone(Blueprint(ModelSettings(**settings), classes, 3, size))


def make_step(*arguments, device=CPU, count=1):
    """A step and its first batches."""
    step, batches = trial_step(make_experiment(*arguments), device)
    return step, list(batches.load(range(count), device, workers=0))


def gradients_of(step, batch, index=0):
    return step.gradient(batch, step.schedule(index))


def record_calls(monkeypatch, owner, name):
    """The list that fills with the arguments and the result of each call of a method."""
    calls, original = [], getattr(owner, name)

    def recorded(*arguments, **keywords):
        calls.append((arguments, original(*arguments, **keywords)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, recorded)
    return calls


def record_searches(monkeypatch):
    searches, start = [], PerturbationSearch.__init__
    monkeypatch.setattr(PerturbationSearch, "__init__", lambda new, *rest: searches.append(new) or start(new, *rest))
    return searches


def table_of(source, **settings):
    return read_table(DataSettings(source=str(source), **settings))


def rows_of(text):
    return list(csv.DictReader(text.splitlines()))


def weights_of(run):
    return load_file(run / "model.safetensors")


def trained_weights_of(run):
    """As they were before calibration."""
    return load_as_trained(CPU, RunFolder(run), trust_code=True).model.state_dict()


def log_of(run, timings=False):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if timings or not key.startswith("time/")} for line in lines]


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def flat_gradient(loss, model):
    return torch.cat([piece.flatten() for piece in torch.autograd.grad(loss, list(model.parameters()))])


def same_steps(first, second, count=3):
    """Two recipes give the same gradients, step after step."""
    (ours, batches), (theirs, _) = (make_step(*arguments, count=count) for arguments in (first, second))
    for index, batch in enumerate(batches):
        for step, gradients in (both := [(step, gradients_of(step, batch, index)) for step in (ours, theirs)]):
            step.update(gradients, step.optimizer.scheduled_lr(index))
        torch.testing.assert_close(both[0][1].model, both[1][1].model, atol=1e-5, rtol=1e-4)


def moved(model, perturbation):
    copy = deepcopy(model)
    vector_to_parameters(parameters_to_vector(model.parameters()).detach() + perturbation, copy.parameters())
    return copy


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def board_of(run):
    return EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()


def fail_before(step, error, monkeypatch):
    schedule = Step.schedule

    def failing(self, index, *rest):
        if index == step:
            raise error
        return schedule(self, index, *rest)

    monkeypatch.setattr(Step, "schedule", failing)
