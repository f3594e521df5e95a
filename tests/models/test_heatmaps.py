import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import layer_norm, normalize

import lowland
from lowland.data.preprocessing import Preprocessing
from lowland.models.backbone import Backbone
from lowland.models.heatmaps import heat_of
from lowland.models.layers import WithPatches
from lowland.models.settings import ModelSettings
from tests.inputs import paint, save

SIDE = 32


def marked(count, seed):
    """Noise, and in every other image a bright square. Also returns the middle of each image's square."""
    generator = torch.Generator().manual_seed(seed)
    images, places = (
        0.1 * torch.randn(count, 3, SIDE, SIDE, generator=generator),
        4 * torch.randint(8, (count, 2), generator=generator),
    )
    for image, (top, left) in zip(images[1::2], places[1::2], strict=True):
        image[:, top : top + 4, left : left + 4] += 2
    return images, places + 2


def vit(**options):
    return timm.create_model("test_vit", img_size=SIDE, patch_size=4, depth=1, num_classes=2, **options)


MODELS = {
    "a class token": vit,
    "a mean": lambda: vit(global_pool="avg"),
    "patches": lambda: WithPatches(vit().requires_grad_(False), (3, SIDE, SIDE), 2),
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(3, 8, 4, 4), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_heat_peaks_on_the_mark_that_a_model_has_learned(kind):
    torch.manual_seed(0)
    model = MODELS[kind]()
    optimizer = torch.optim.Adam(model.parameters(), 3e-2 if kind == "patches" else 3e-3)
    for step in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(marked(16, step)[0]), torch.arange(16) % 2).backward()
        optimizer.step()
    images, places = (each[1::2] for each in marked(20, 100))
    backbone = Backbone(model.requires_grad_(False), Preprocessing(SIDE, (0.0,) * 3, (1.0,) * 3), ModelSettings())
    peaks = torch.stack(
        torch.unravel_index(heat_of(backbone, images, torch.ones(10).long()).flatten(1).argmax(1), (SIDE, SIDE)), 1
    )
    assert ((peaks - places).abs().amax(1) <= 4).sum() >= 9


def test_the_patches_features_are_each_channels_maximum_in_a_late_block():
    trunk, images = timm.create_model("test_vit", img_size=SIDE, patch_size=8, depth=4).eval(), marked(2, 0)[0]
    model = WithPatches(trunk, (3, SIDE, SIDE), 2)
    tokens = trunk.blocks[:3](trunk._pos_embed(trunk.patch_embed(images)))[:, 1:]
    expected = torch.cat([normalize(trunk(images)), normalize(layer_norm(tokens, [64]).amax(1))], 1)
    torch.testing.assert_close(model(images), model.head(expected))


def test_predict_and_the_page_draw_heat_maps(clip, backbone, cli, refusal, tmp_path):
    keys = (
        *clip,
        backbone[0].replace("name", "second"),
        f"data.source={paint(tmp_path / 'data', ['red', 'green'], 4, 0)}",
    )
    test = paint(tmp_path / "test", ["red", "green"], 2, seed=1)
    next(test.glob("red/*")).rename(test / "green/wrong.png")
    run = lowland.train("ssl/photos", *keys, f"data.test={test}", out=tmp_path / "run").path
    for folder in "ab":
        save(Image.fromarray(np.full((20, 80, 3), 200, np.uint8)), tmp_path / "new" / folder / "same.png")
    cli("predict", run, tmp_path / "new", "--heatmaps", tmp_path / "heat")
    assert [Image.open(tmp_path / "heat" / folder / "same.png.jpg").size for folder in "ab"] == [(448, 112)] * 2
    assert "exists already" in refusal("predict", run, tmp_path / "new", "--heatmaps", tmp_path / "heat")
    cli("evaluate", run, "--html", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("Where the model sees red") == 1
