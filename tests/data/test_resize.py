import numpy as np
import pytest
import timm
import torch
from PIL import Image

import lowland
from lowland.data.preprocessing import Preprocessing
from lowland.models.build import CROP_MODES
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import stored_recipe
from lowland.run.stages.backbone import first_backbone
from tests.helpers import CPU, make_experiment, make_step, rows_of
from tests.inputs import save, scene, write_images

MEAN = (0.4, 0.5, 0.6)


@pytest.mark.parametrize(("mode", "resize"), CROP_MODES.items())
@pytest.mark.parametrize("wanted", [(24, 24), (12, 20)])
def test_any_shape_gets_the_pixels_that_timm_gives_it(mode, resize, wanted):
    interpolation = "bilinear" if resize == "squash" else "bicubic"
    keys = {"crop_pct": 1.0, "crop_mode": mode, "interpolation": interpolation, "mean": MEAN, "normalize": False}
    transform = timm.data.create_transform((3, *wanted), **keys)
    for seed, size in enumerate(np.random.default_rng(0).integers(5, 90, (40, 2)).tolist()):
        image = scene(seed).resize(size)
        ours = Preprocessing(wanted, MEAN, MEAN, resize).pixels(image)
        assert np.abs(ours.astype(int) - transform(image).permute(1, 2, 0).numpy()).max() <= 1


@pytest.mark.parametrize("resize", CROP_MODES.values())
@pytest.mark.parametrize("size", [(1, 5000), (5000, 1), (1, 1)])
def test_a_line_of_pixels_gets_the_size_too(resize, size):
    assert Preprocessing((8, 12), (0.5,), (0.5,), resize).pixels(Image.new("RGB", size)).shape == (8, 12, 1)


@pytest.mark.parametrize("keys", [["task=ssl"], ["task=ssl", "data.augment=[HorizontalFlip]"], ["task=domaingen"]])
def test_training_sees_the_borders_that_scoring_does(keys, tmp_path):
    for name in ("art/cat", "art/dog"):
        for index in range(6):
            save(Image.new("RGB", (90, 12 + index), "white"), tmp_path / name / f"{index}.png")
    keys = *keys[1:], "data.layout=domain/class", "data.labels=null", "data.val=null", "data.test=null", keys[0]
    recipe = f"{keys[-1].removeprefix('task=')}/digits"

    def spread(resize):
        _, (batch,) = make_step(recipe, "method=erm", f"data.source={tmp_path}", f"data.resize={resize}", *keys[:-1])
        return batch.labeled[0].flatten(2).std(2).mean()

    assert spread("crop") < 0.01 < 0.1 < spread("pad")


def test_auto_shows_ones_own_images_whole_and_each_way_has_its_own_features(backbone, cli, tmp_path):
    source = write_images(tmp_path / "data", ["cat", "dog"])
    wide = [save(scene(seed).resize((60, 20)), tmp_path / f"wide/{seed}.png") for seed in range(2)]

    def train(name, *keys):
        run = lowland.train("ssl/dinov2", *backbone, f"data.source={source}", *keys, out=tmp_path / name).path
        return stored_recipe(RunFolder(run)).settings.data.resize, run

    (_, cropping), (_, padding) = train("crop", "data.resize=crop"), train("pad", "data.resize=pad")
    assert train("auto")[0] == "squash"
    assert (
        first_backbone(make_experiment("ssl/dinov2", *backbone, "data.source=digits"), CPU).preprocessing.resize
        == "crop"
    )
    assert train("next", f"model.start_from={padding}")[0] == "pad"
    for run in (cropping, padding):
        confidences = [float(row["confidence"]) for row in rows_of(cli("predict", run, tmp_path / "wide").out)]
        assert confidences == pytest.approx([each.confidence for each in lowland.load(run).predict(wide)], abs=1e-5)
    assert not torch.allclose(lowland.load(cropping).features(wide), lowland.load(padding).features(wide))
