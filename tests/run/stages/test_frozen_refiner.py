import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import lowland
from lowland.commands import sweep
from lowland.commands.sweep import estimate
from lowland.common.methods.sft import SftRelabeler
from lowland.data.preprocessing import Preprocessing
from lowland.models.scoring import EvalLoader
from lowland.run.recipes import load_recipe
from lowland.run.stages import train
from tests.helpers import CPU, PLAIN, fail_before, make_experiment, record_calls, same_bits, tiny, weights_of
from tests.inputs import write_backbone


def test_its_labels_are_those_of_a_head_on_the_named_network_at_its_own_size(tmp_path, monkeypatch):
    monkeypatch.setattr("lowland.run.stages.backbone.FROZEN_REFINER_SIZE", 32)
    name = write_backbone(tmp_path / "teacher", "test_resnet", in_chans=3).removeprefix("model.name=")
    arguments = tiny("domaingen", "sft", "sft.frozen=true", f"sft.model={name}", "steps=1", "optimizer.lr=1e-9")
    monkeypatch.setattr("lowland.utils.hardware.best_precision", lambda device: "bf16")  # the run asks for fp32
    calls, embedded = record_calls(monkeypatch, SftRelabeler, "relabel"), record_calls(monkeypatch, train, "embed")
    lowland.train(*arguments, out=tmp_path / "run")

    experiment, ((refiner, batch, _), output) = make_experiment(*arguments), calls[0]
    loader = EvalLoader(experiment.table.images, Preprocessing(32, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)))
    images = torch.cat(list(loader.load(batch.labeled_rows.numpy(), CPU, 0)))
    features = timm.create_model(name, pretrained=True, num_classes=0).eval()(images)
    torch.testing.assert_close(output.logits, refiner.optimizer.network.model.head(features), atol=1e-3, rtol=0)
    assert (output.logits.argmax(1) == batch.labels).float().mean() > 0.4  # so the head was fitted
    assert np.array_equal(embedded[0][1].rows, np.sort(experiment.split.labeled))


def stop(arguments, out, monkeypatch):
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*arguments, out=out)


@pytest.mark.parametrize("starts_from_a_run", [False, True])
def test_it_learns_and_a_resumed_run_is_the_unbroken_one(starts_from_a_run, tmp_path, monkeypatch):
    arguments = tiny("ssl", "fixmatch+sft", PLAIN, "sft.frozen=true", "checkpoint_every=2")
    if starts_from_a_run:
        base = lowland.train(*tiny("ssl", "erm", PLAIN), out=tmp_path / "base")
        arguments = *arguments, f"model.start_from={base.path}"
    calls = record_calls(monkeypatch, SftRelabeler, "relabel")
    lowland.train(*arguments, out=tmp_path / "unbroken")
    (refiner, first_batch, context), first = calls[0]
    assert not torch.allclose(refiner.relabel(first_batch, context).logits, first.logits)

    stop(arguments, tmp_path / "resumed", monkeypatch)
    lowland.train(*arguments, out=tmp_path / "resumed")
    assert same_bits(weights_of(tmp_path / "unbroken"), weights_of(tmp_path / "resumed"))


def test_a_resume_is_refused_once_its_network_has_other_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("lowland.run.stages.backbone.FROZEN_REFINER_SIZE", 32)
    name = write_backbone(tmp_path / "teacher", "test_resnet", in_chans=3).removeprefix("model.name=")
    arguments = tiny("ssl", "sft", "sft.frozen=true", f"sft.model={name}", "checkpoint_every=2")
    stop(arguments, tmp_path / "run", monkeypatch)
    file = tmp_path / "teacher/model.safetensors"
    save_file({key: 2 * weight for key, weight in load_file(file).items()}, file)
    with pytest.raises(ValueError, match="weights of SFT's frozen refiner are not those"):
        lowland.train(*arguments, out=tmp_path / "run")


def test_muon_leaves_its_head_to_adam(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, SftRelabeler, "relabel")
    lowland.train(*tiny("ssl", "sft", PLAIN, "sft.frozen=true", "optimizer.name=muon", "steps=1"), out=tmp_path)
    (refiner, _, _), _ = calls[0]
    assert not any(refiner.optimizer._is_hidden)


def test_a_dry_run_counts_its_embedding(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(estimate, "_time_image", lambda _, backbone: 3600.0 * backbone.settings.frozen)
    monkeypatch.setattr(estimate, "_time_step", lambda *_: (0.0, 1))
    calls = record_calls(monkeypatch, sweep, "estimate_seconds")
    arguments = tiny("ssl", "sft", PLAIN, "sft.frozen=true")
    cli("sweep", *arguments, "--dry-run", "--out", tmp_path / "runs")
    assert calls[0][1] == 3600 * len(make_experiment(*arguments).split.labeled)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (("model.name=cnn-2",), "needs a pretrained network"),
        ((PLAIN, "sft.model=cnn-2"), "needs a pretrained network"),
        ((PLAIN, "model.frozen=true"), "Drop sft.frozen"),
        ((PLAIN, "sft.model=no-such-net"), "Choose another sft.model"),
    ],
)
def test_it_is_refused_where_it_has_no_meaning(keys, cause, refusal, tmp_path):
    message = refusal("train", *tiny("domaingen", "sft", "sft.frozen=true", *keys), "--out", tmp_path / "run")
    assert cause in message
    assert "model.frozen=true" in keys or "sft.frozen=false" in message


@pytest.mark.parametrize(
    ("keys", "frozen"),
    [
        ((), True),
        (("sft.model=resnet50.tv_in1k",), True),
        (("sft.model=cnn-8",), False),
        (("model.pretrained=false",), False),
        (("model.frozen=true",), False),
        (("model.start_from=earlier",), False),
        ((PLAIN,), False),
    ],
)
def test_the_cpu_recipe_takes_it_where_the_refiner_has_published_weights(keys, frozen):
    assert load_recipe("domaingen/pacs-cpu", *keys).parts["sft"].frozen is frozen
