import numpy as np
import pytest
from PIL import ImageDraw, ImageOps

from lowland.data.mirroring import mirroring_swaps_classes
from lowland.run.stages.train import trial_step
from tests.helpers import CPU, make_experiment, table_of, tiny
from tests.inputs import save, scene, write_images


@pytest.mark.parametrize(
    ("classes", "swaps"),
    [
        (["turn_left", "turn_right", "stop"], True),
        (["LeftEye", "RightEye"], True),
        (["b", "d"], True),
        (["turnleft", "turnright"], True),
        (["OD", "OS"], True),
        (["bright", "left"], False),
    ],
)
def test_mirroring_swaps_classes_that_are_named_as_opposites(classes, swaps, tmp_path):
    table = table_of(write_images(tmp_path, classes))
    assert mirroring_swaps_classes(table, table.rows("train")) == swaps


@pytest.mark.parametrize("count", [10, 60])
@pytest.mark.parametrize("swaps", [False, True])
def test_mirroring_swaps_classes_that_look_like_each_others_mirror_images(swaps, count, tmp_path):
    for number in range(60):
        (x, y), sign = (
            np.random.default_rng(number).integers(-3, 4, 2),
            scene(number, 32).point(lambda value: value // 2),
        )
        ImageDraw.Draw(sign).polygon([(6 + x, 16 + y), (26 + x, 5 + y), (26 + x, 27 + y)], fill="white")
        if swaps:
            save(ImageOps.mirror(sign) if number % 2 else sign, tmp_path / f"{number % 2}/{number}.png")
        else:
            save(sign.rotate(90 * (number % 2) + 180 * (number % 4 > 1)), tmp_path / f"{number % 2}/{number}.png")
    keys = f"data.source={tmp_path}", f"data.labels={count}", "data.flip=auto"
    assert trial_step(make_experiment(*tiny("ssl", "erm", *keys)), CPU)[0].settings.data.flip != swaps
