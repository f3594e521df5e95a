"""The batched views against PIL's, which are made one image at a time."""

import numpy as np
import pytest
import torch
from PIL import Image

from lowland.common.data.augment import PipelineViewLoader
from lowland.common.data.batched import cut_out, operate, shifted
from lowland.common.data.loaders import ResidentViewLoader, WorkerViewLoader
from lowland.common.data.operations import GRAY, OPERATIONS
from lowland.data.preprocessing import Preprocessing
from lowland.run.stages.train import trial_step
from lowland.utils.distributed import DistributedContext
from tests.common.data.reference import PIL_OPERATIONS
from tests.helpers import CPU, batches_for, make_experiment, tiny

WARPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")


def images(count, side, channels):
    """Noise of every range, and a flat, a white and a two-tone image."""
    random = np.random.default_rng(0)
    low, high = np.sort(random.integers(0, 256, (2, count, 1, 1, channels)), axis=0)
    pixels = random.integers(low, high + 1, (count, side, side, channels)).astype(np.uint8)
    pixels[0], pixels[1], pixels[2] = 90, 255, 255 * (pixels[2] % 2)
    return pixels


def by_pil(name, pixels, magnitude):
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(PIL_OPERATIONS[name](image, float(magnitude)))


@pytest.mark.parametrize(("side", "channels"), [(32, 3), (21, 1), (8, 3)])
@pytest.mark.parametrize("name", PIL_OPERATIONS)
def test_each_operation_is_pils(name, side, channels):
    low, high, operation = OPERATIONS[name]
    pixels, magnitudes = images(60, side, channels), np.random.default_rng(1).uniform(low, high, 60).astype("f")
    found = operation(torch.tensor(pixels), torch.tensor(magnitudes).view(-1, 1, 1, 1)).numpy()
    expected = np.stack([by_pil(name, *each) for each in zip(pixels, magnitudes, strict=True)])
    if name in WARPS:  # PIL's coordinates have 16 bits after the point, so a rare pixel takes its neighbor
        assert (found != expected).mean() < 1e-3
    else:  # its autocontrast falls just short of some whole numbers, and its versions round a blend differently
        rounds = name in ("autocontrast", "brightness", "color", "contrast", "sharpness")
        assert abs(found.astype(int) - expected).max() <= rounds


def test_each_image_gets_its_own_operations_in_order():
    pixels, draws = images(200, 16, 3), np.random.default_rng(2).random((200, 4))
    found = torch.tensor(pixels)
    operate(found, draws)
    for image, pairs, result in zip(torch.tensor(pixels), draws.reshape(-1, 2, 2), found, strict=True):
        for choice, level in pairs:
            low, high, operation = list(OPERATIONS.values())[int(14 * choice)]
            image = operation(image[None], torch.full((1, 1, 1, 1), low + level * (high - low)))[0]
        assert torch.equal(image, result)


@pytest.mark.parametrize("flip", [False, True])
def test_the_weak_view_is_a_mirror_and_a_shift_with_reflection(flip):
    pixels = images(5, 16, 3)
    padded = np.pad(pixels[4], ((2, 2), (2, 2), (0, 0)), mode="reflect")
    expected = [padded[top : top + 16, left : left + 16] for top in range(5) for left in range(5)]
    expected += [view[:, ::-1] for view in expected if flip]
    found = shifted(torch.tensor(pixels), np.full(600, 4), np.random.default_rng(0).random((600, 3)), flip)
    assert {view.tobytes() for view in found.numpy()} == {view.tobytes() for view in expected}


def test_the_cutout_is_a_gray_square_of_at_most_half_the_side():
    found = torch.zeros(300, 16, 16, 3, dtype=torch.uint8)
    cut_out(found, np.random.default_rng(0).random((300, 3)))
    assert set(found.unique().tolist()) == {0, GRAY}
    gray = (found == GRAY).all(3)
    heights, widths = gray.any(2).sum(1), gray.any(1).sum(1)
    assert torch.equal(found.count_nonzero((1, 2, 3)), 3 * heights * widths)
    assert set(heights.tolist()) == set(widths.tolist()) == set(range(9))
    assert gray.any(0).all()


def test_a_view_depends_neither_on_the_steps_made_with_it_nor_on_the_processes():
    experiment = make_experiment(*tiny("ssl", "fixmatch", "data.image_size=20", "batch_size=6"))
    batches = trial_step(experiment, CPU)[1]
    together = [batch.strong[0] for batch in batches.load(range(20), CPU, 0)]
    for step in (0, 7, 19):
        shares = [
            batches_for(experiment, batches.preprocessing, DistributedContext(rank, 3))[step].strong[0]
            for rank in range(3)
        ]
        assert torch.equal(batches.preprocessing.inputs(torch.cat(shares), CPU), together[step])


@pytest.mark.parametrize(
    ("override", "kind"),
    [
        ("data.image_size=64", ResidentViewLoader),
        ("data.image_size=65", WorkerViewLoader),
        ("data.augment=[]", PipelineViewLoader),
    ],
)
def test_large_images_and_a_users_pipeline_go_to_workers(override, kind):
    assert isinstance(trial_step(make_experiment(*tiny("ssl", "erm", override)), CPU)[1].view_loader, kind)


def test_a_set_of_over_a_gigabyte_is_not_held():
    cifar = Preprocessing(32, (0.5,) * 3, (0.5,) * 3)
    assert [ResidentViewLoader.fits(count, cifar) for count in (349_525, 349_526)] == [True, False]
