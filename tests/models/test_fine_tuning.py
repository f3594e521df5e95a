"""Models from repositories, heads that are no nn.Linear, LoRA and layer decay."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image
from safetensors.torch import load_file
from timm.optim import param_groups_layer_decay

import lowland
from lowland.models.adapters import add_lora, merged
from tests.helpers import backbone_of, log_of, make_step, rows_of, snapshot, tiny, weights_of
from tests.inputs import write_backbone, write_images

CLASSES = ["cat", "dog", "emu"]
SHORT = "steps=3", "batch_size=4", "optimizer.warmup=0"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return f"data.source={write_images(tmp_path_factory.mktemp('pets'), CLASSES, count=10, size=20)}"


def on_the_hub(folder):
    """Where the hub's client keeps what it has downloaded."""
    repository = Path(HF_HUB_CACHE, "models--someone--small")
    shutil.move(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    return "model.name=hf-hub:someone/small", repository


@pytest.mark.parametrize("hub", [False, True])
def test_a_repository_gives_weights_and_normalization_and_its_run_outlives_it(hub, source, cli, tmp_path):
    name, folder = write_backbone(tmp_path / "model"), tmp_path / "model"
    published = load_file(folder / "model.safetensors")
    if hub:
        name, folder = on_the_hub(folder)
    printed = cli("train", "ssl/dinov2", source, name, "data.image_size=17", "--out", tmp_path / "run")
    assert "Using data.image_size=16" in printed.err
    shutil.rmtree(folder)
    model, weights = lowland.load(tmp_path / "run"), weights_of(tmp_path / "run")
    assert (model.backbone.preprocessing.size, model.backbone.preprocessing.mean) == (16, (0.4, 0.5, 0.6))
    assert {key for key in published if not torch.equal(published[key], weights[key])} == {"head.weight", "head.bias"}
    assert model.predict(Path(source.split("=")[1], "emu/000.png"))[0].label == "emu"


def test_any_timm_model_gets_whole_patches():
    assert backbone_of(3, (28, 36), name="test_vit").preprocessing.size == (32, 32)


def test_a_repository_that_cannot_be_read_says_why(source, refusal, tmp_path):
    arguments = "train", "ssl/dinov2", source, "--out", tmp_path / "run"
    assert "Cannot reach the hub" in refusal(*arguments, "model.name=hf-hub:someone/else")
    assert "Name a folder with timm's" in refusal(*arguments, f"model.name=local-dir:{tmp_path}")
    (tmp_path / "config.json").write_text('{"model_type": "dinov2"}')
    assert "not in timm's format" in refusal(*arguments, f"model.name=local-dir:{tmp_path}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["levit_128s", "dla34", "deit_tiny_distilled_patch16_224"])
def test_a_head_that_is_not_one_linear_layer_is_replaced(name, source, tmp_path):
    keys = f"model.name={name}", "model.pretrained=false", "data.image_size=32", "data.test=0.3", "precision=fp32"
    result = lowland.train("ssl/dinov2", source, *keys, out=tmp_path)
    model, paths = lowland.load(tmp_path), sorted(Path(source.split("=")[1]).rglob("*.png"))
    tested = [paths[row] for row in json.loads((tmp_path / "split.json").read_text())["test"]]
    assert result.accuracy == np.mean([model.predict(path)[0].label == path.parent.name for path in tested])
    weights = weights_of(tmp_path)
    logits = model.features(tested) @ weights["head.weight"].T + weights["head.bias"]
    torch.testing.assert_close(logits, model(model.prepare(tested)))


@pytest.mark.parametrize(("name", "adapted"), [("test_vit", "blocks.0.attn.qkv"), ("test_resnet", "layer1.0.conv1")])
def test_lora_starts_as_the_model_and_merges_into_it(name, adapted):
    model, images = backbone_of(3, 32, name=name, lora=2).model.eval(), torch.randn(2, 3, 32, 32)
    plain, before = backbone_of(3, 32, name=name).model.eval(), model(images)
    weight = model.get_parameter(f"{adapted}.weight").clone()
    add_lora(model, "head" if name == "test_vit" else "fc", 2)
    torch.testing.assert_close(model(images), before)
    for key, factor in model.named_parameters():
        if key.endswith(".0.b"):
            torch.nn.init.normal_(factor, std=0.1)
    plain.load_state_dict(merged(model.state_dict()))
    torch.testing.assert_close(plain(images), model(images))
    assert torch.linalg.matrix_rank((plain.get_parameter(f"{adapted}.weight") - weight).flatten(1), 1e-4) == 2


@pytest.mark.parametrize("method", ["erm", "fixmatch+sam+iam+sft", "ivon"])
def test_only_lora_and_the_head_train(method, backbone):
    step, batches = make_step(*tiny("ssl", method, *backbone, "model.lora=2"), count=2)
    before = snapshot(step.network.model)
    for index, batch in enumerate(batches):
        step(batch, index)
    changed = {name for name, now in snapshot(step.network.model).items() if not torch.equal(now, before[name])}
    factors = {f"blocks.{block}.attn.qkv.parametrizations.weight.0.{each}" for block in (0, 1) for each in "ab"}
    assert changed == {"head.weight", "head.bias", *factors}


@pytest.mark.parametrize("size", ["16", "[12,20]"])
@pytest.mark.slow
def test_both_exports_of_a_lora_run_match_predict(size, source, backbone, cli, tmp_path):
    keys = *backbone, f"data.image_size={size}", *SHORT, "optimizer.lr=0.02", "evaluate_every=null", "data.labels=9"
    lowland.train("ssl/dinov2-lora", source, *keys, out=tmp_path / "run")
    published = load_file(Path(backbone[0].split(":")[1], "model.safetensors"))
    assert (weights_of(tmp_path / "run")["blocks.0.attn.qkv.weight"] != published["blocks.0.attn.qkv.weight"]).any()
    image = Image.effect_noise((70, 45), 60).convert("RGB")
    image.save(tmp_path / "new.png")
    rows = rows_of(cli("predict", tmp_path / "run", tmp_path / "new.png", "--top", 3).out)
    expected = [float(row["confidence"]) for row in sorted(rows, key=lambda row: row["label"])]
    for form in ("timm", "onnx"):
        cli("export", tmp_path / "run", "--format", form, "--out", tmp_path / form)

    theirs = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    np.testing.assert_allclose(theirs(transform(image)[None]).softmax(1)[0].detach(), expected, atol=1e-3)
    session = onnxruntime.InferenceSession(tmp_path / "onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert about["resize"] == "crop, bicubic with antialiasing"
    crop = timm.data.create_transform((3, *about["size"]), crop_pct=1, interpolation="bicubic", normalize=False)
    pixels = crop(image)[None].numpy() / np.float32(255)
    np.testing.assert_allclose(
        torch.tensor(session.run(None, {"images": pixels})[0]).softmax(1)[0], expected, atol=1e-3
    )


@pytest.mark.parametrize("more", [(), ("ema=0.5",), ("method=swad", "swad.opens_after=1", "evaluate_every=1")])
def test_a_run_that_does_harm_delivers_its_start(more, source, backbone, cli, tmp_path):
    keys = *backbone, *SHORT, "method=erm", "optimizer.lr=1", "model.lora=0", "data.test=0.2", *more
    result = lowland.train("ssl/dinov2-lora", source, *keys, out=tmp_path)
    log = log_of(tmp_path)
    assert log[-1]["accuracy/val"] < log[0]["accuracy/val"] == result.val_accuracy
    assert (result.step, result.selection) == (0, "validation")
    assert f"No step of {result.method} did better" in str(result)
    assert cli("evaluate", tmp_path).out.startswith(f"test accuracy {log[0]['accuracy/test']:.2%}")
    assert json.loads(cli("report", tmp_path, "--format", "json").out)[0]["mean"] == result.accuracy


def test_layer_decay_gives_timms_rates(backbone):
    keys = *backbone, "optimizer={name: sgd, lr: 1, momentum: 0, weight_decay: 0, schedule: constant}"
    changes = []
    for decay in (1, 0.5):
        step, (batch,) = make_step(*tiny("ssl", "erm", *keys, f"optimizer.layer_decay={decay}"))
        model, before = step.network.model, snapshot(step.network.model)
        step(batch, 0)
        changes.append({name: (weight - before[name]).norm().item() for name, weight in model.named_parameters()})
    groups = param_groups_layer_decay(model, layer_decay=0.5)
    scales = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    assert set(scales.values()) == {1, 0.5, 0.25, 0.125}
    assert {name: changes[1][name] / changes[0][name] for name in changes[0]} == pytest.approx(
        {name: scales[weight] for name, weight in model.named_parameters()}, rel=1e-2
    )
