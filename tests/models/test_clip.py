import shutil
import sys

import numpy as np
import onnxruntime
import open_clip
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

import lowland
from lowland.models.backbone import Backbone
from lowland.run.experiment import draw_experiment
from lowland.run.recipes import load_recipe
from lowland.run.stages.backbone import first_backbone
from lowland.run.stages.head import fit_head
from lowland.run.stages.settle import settle
from lowland.run.stages.train import build_step
from lowland.utils.distributed import SINGLE_PROCESS
from tests.helpers import CPU, record_calls, rows_of
from tests.inputs import domain_folders, save, scene, write_clip, write_images, write_siglip

CLASSES = ("red_fox", "sea {lion}", "yak")
TEMPLATES = 'model.templates=["a {}", "the big {}."]'


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Images of several shapes."""
    root = tmp_path_factory.mktemp("photos")
    for seed in range(18):
        split, size = ("train", "test")[seed % 2], [(40, 23), (17, 31), (16, 16), (9, 12)][seed % 4]
        save(scene(seed).resize(size), root / split / CLASSES[seed % 3] / f"{seed}.png")
    return root


def zero_shot(clip, paths):
    """Returns the features and the logits by open_clip alone."""
    place = clip[0].removeprefix("model.name=open-clip:")
    model, transform = open_clip.create_model_from_pretrained(place)
    with torch.no_grad():
        features = model.eval().encode_image(torch.stack([transform(Image.open(path)) for path in paths]))
        templates, names = ["a {}".format, "the big {}.".format], [name.replace("_", " ") for name in CLASSES]
        weights = open_clip.build_zero_shot_classifier(model, open_clip.get_tokenizer(place), names, templates)
        return features, model.logit_scale.exp() * normalize(features) @ weights


@pytest.fixture(scope="module")
def run(clip, photos, tmp_path_factory):
    return lowland.train(
        "ssl/clip", *clip, TEMPLATES, "data.resize=crop", f"data.source={photos}", out=tmp_path_factory.mktemp("run")
    ).path


def test_features_and_logits_are_those_of_open_clip(clip, photos, run):
    paths, model = sorted(photos.rglob("*.png")), lowland.load(run)
    features, logits = zero_shot(clip, paths)
    torch.testing.assert_close(model.features(paths), features, atol=5e-3, rtol=0)  # a pixel may round otherwise
    ours = model(model.prepare(paths)).detach() / features.norm(dim=1, keepdim=True)
    torch.testing.assert_close(ours / ours.norm(), logits / logits.norm(), atol=1e-3, rtol=0)


def test_siglip_gives_open_clips_features_and_reads_padded_names(photos, tmp_path):
    keys = write_siglip(tmp_path / "siglip"), "data.image_size=160", "precision=fp32", 'model.templates=["A {}!"]'
    model = lowland.load(lowland.train("ssl/clip", *keys, f"data.source={photos}", out=tmp_path / "run").path)
    theirs, paths = open_clip.create_model(f"local-dir:{tmp_path / 'siglip'}").eval(), sorted(photos.rglob("*.png"))
    tokens = torch.tensor([[3, 6, 7, 1, 2, 2, 2, 2], [3, 8, 9, 1, 2, 2, 2, 2], [3, 10, 1, 2, 2, 2, 2, 2]])
    with torch.no_grad():
        torch.testing.assert_close(model.features(paths), theirs.encode_image(2 * model.prepare(paths) - 1))
        torch.testing.assert_close(normalize(model.backbone.linear.weight), theirs.encode_text(tokens, normalize=True))


def test_the_logits_start_at_about_the_scale_of_clips(clip, photos):
    experiment = draw_experiment(load_recipe("ssl/clip", *clip, TEMPLATES, f"data.source={photos}"))
    fit_head(experiment, backbone := first_backbone(experiment, CPU), None, SINGLE_PROCESS)
    features, logits = zero_shot(clip, sorted(photos.rglob("*.png")))
    assert 0.6 < backbone.linear(features).norm() / logits.norm() < 1.6


def test_zero_shot_embeds_only_the_test_images(photos, tmp_path, monkeypatch):
    model = write_clip(tmp_path / "clip", layers=1)
    calls = record_calls(monkeypatch, Backbone, "features")
    lowland.train("ssl/clip", model, "data.image_size=16", f"data.source={photos}", out=tmp_path / "run")
    assert [len(features) for _, features in calls if len(features) > 1] == [9]


def test_without_test_images_zero_shot_is_scored_on_every_label(clip, photos, tmp_path):
    result = lowland.train(
        "ssl/clip", *clip, TEMPLATES, "data.resize=crop", f"data.source={photos / 'train'}", out=tmp_path
    )
    paths = sorted(photos.glob("train/*/*.png"))
    guesses = zero_shot(clip, paths)[1].argmax(1)
    right = [CLASSES[guess] == path.parent.name for guess, path in zip(guesses, paths, strict=True)]
    assert result.cross_validation["accuracy"] == pytest.approx(np.mean(right))


def test_zero_shot_is_scored_with_one_image_of_each_class(clip, tmp_path):
    source = write_images(tmp_path / "data", CLASSES, count=1)
    result = lowland.train("ssl/clip", *clip, f"data.source={source}", out=tmp_path / "run")
    guesses = lowland.load(result.path).predict(sorted(source.glob("*/*")))
    right = [guess.label == name for guess, name in zip(guesses, CLASSES, strict=True)]
    assert result.cross_validation["images"] == 3
    assert result.cross_validation["accuracy"] == pytest.approx(np.mean(right))


def test_both_exports_match_predict_and_need_no_text_encoder(clip, photos, cli, tmp_path, monkeypatch):
    model = write_clip(tmp_path / "clip")
    cli(
        "train",
        "ssl/clip",
        *clip,
        model,
        f"data.source={photos}",
        "data.resize=crop",
        "steps=3",
        "batch_size=4",
        "--out",
        tmp_path / "run",
    )
    shutil.rmtree(tmp_path / "clip")
    monkeypatch.setitem(sys.modules, "open_clip", None)
    monkeypatch.setitem(sys.modules, "lowland.models.clip", None)
    rows = rows_of(cli("predict", tmp_path / "run", photos / "test").out)
    cli("export", tmp_path / "run", "--format", "onnx", "--out", tmp_path / "model.onnx")
    cli("export", tmp_path / "run", "--format", "timm", "--out", tmp_path / "timm")

    paths, session = [row["path"] for row in rows], onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (by_onnx,) = session.run(None, {"images": lowland.load(tmp_path / "run").prepare(paths).numpy()})
    exported = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(exported))
    by_timm = exported(torch.stack([transform(Image.open(path)) for path in paths]))
    for logits in (torch.from_numpy(by_onnx), by_timm):
        confidences, labels = logits.softmax(1).max(1)
        assert [CLASSES[label] for label in labels] == [row["label"] for row in rows]
        assert confidences.tolist() == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-3)


@pytest.mark.parametrize("tuning", ["model.frozen=true", "model.lora=2", "model.prompts=2", "model.freeze_share=0"])
def test_the_model_and_its_refiner_start_from_the_names_and_train(tuning, clip, cli, tmp_path):
    source = write_images(tmp_path / "data", domain_folders())
    keys = *clip, f"data.source={source}", "data.test_domain=art", "batch_size=2", "method=sft", "model.frozen=false"
    experiment = draw_experiment(load_recipe("domaingen/clip", *keys, tuning))
    fit_head(experiment, backbone := first_backbone(experiment, CPU), None, SINGLE_PROCESS)
    if not experiment.settings.model.frozen:
        step, _ = build_step(settle(experiment, backbone, SINGLE_PROCESS), backbone, None, SINGLE_PROCESS, "start")
        refiner = step.refiner.optimizer.network
        assert torch.cosine_similarity(refiner.weights["head.weight"], backbone.linear.weight).min() > 0.9999
        assert ("fc_norm.weight" in step.network.weights) == tuning.startswith("model.freeze_share")
    result = lowland.train("domaingen/clip", *keys, tuning, "steps=2", "evaluate_every=null", out=tmp_path / "run")
    assert (
        torch.cosine_similarity(lowland.load(result.path).backbone.linear.weight, backbone.linear.weight).min() > 0.99
    )
    assert cli("evaluate", result.path).out.startswith(f"test accuracy {result.accuracy:.2%}")


def test_another_text_encoder_is_another_run(photos, refusal, tmp_path):
    keys = write_clip(tmp_path / "clip"), "data.image_size=16", f"data.source={photos}"
    lowland.train("ssl/clip", *keys, out=tmp_path / "run")
    weights = load_file(file := tmp_path / "clip/open_clip_model.safetensors")
    save_file(weights | {"text_projection": -weights["text_projection"]}, file)
    assert "have changed" in refusal("train", "ssl/clip", *keys, "--out", tmp_path / "run")


def test_what_cannot_give_a_text_head_is_refused(clip, backbone, photos, refusal, tmp_path):
    def refused(*keys):
        return refusal("train", "ssl/clip", *clip, f"data.source={photos}", *keys, "--out", tmp_path / "run")

    assert f"set model.name=open-clip:{backbone[0].removeprefix('model.name=')}" in refused(backbone[0])
    assert "must each have {}" in refused("model.templates=[a photo]")
    assert "Put quotes around" in refused("model.templates=[a photo of a {}]")
    gray = "data.test_domain=75", clip[0].replace("model.name", "sft.model"), "--out", tmp_path / "run"
    assert "other colors" in refusal("train", "domaingen/digits", *gray)
    assert "always comes with its weights" in refused("model.pretrained=false")
    assert "as open-clip:hf-hub:OWNER/NAME" in refused("model.name=open-clip:ViT-B/16")
    assert "Cannot reach the hub" in refused("model.name=open-clip:hf-hub:some/clip")
    assert "CLIP's or SigLIP's design" in refused(write_clip(tmp_path / "pooled", pool_type="avg"))
    model = write_clip(tmp_path / "bare")
    (tmp_path / "bare/open_clip_model.safetensors").unlink()  # open_clip would go on with random weights
    assert "Name a folder with" in refused(model)
    assert not (tmp_path / "run").exists()
