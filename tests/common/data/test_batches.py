import numpy as np
import pytest
import torch

from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.samplers import InfiniteSampler
from lowland.common.data.views.augment import GRAY, OPERATIONS, RandAugment, Shift, Views, mirror
from lowland.common.stages.train import trial_step
from lowland.common.utils.errors import InputError
from tests.helpers import CPU, batches_for, make_experiment, make_step, tiny, write_images

PIXELS = np.random.default_rng(0).integers(0, 100, (16, 16, 3), dtype=np.uint8)


@pytest.mark.parametrize("size", [3, 7, 20])
def test_a_stream_draws_every_row_once_a_lap_in_a_new_order(size):
    sampler = InfiniteSampler(np.arange(10, 17), size, seed=0)
    laps = np.concatenate([sampler.at(step) for step in range(21)]).reshape(-1, 7)
    assert (np.sort(laps) == np.arange(10, 17)).all()
    assert len({tuple(lap) for lap in laps}) > len(laps) * 0.8


@pytest.mark.parametrize("task", ["ssl", "domaingen"])
def test_workers_change_no_batch_and_repeat_no_draw(task):
    _, batches = trial_step(make_experiment(*tiny(task, "fixmatch", "data.image_size=16")), CPU)
    alone, helped = (
        torch.cat([torch.cat(batch.labeled + batch.strong) for batch in batches.load(range(4), CPU, workers)])
        for workers in (0, 2)
    )
    assert torch.equal(alone, helped)
    assert len(alone.unique(dim=0)) == len(alone)


def test_the_weak_view_is_a_mirror_and_a_shift_with_reflection():
    padded = np.pad(PIXELS, ((2, 2), (2, 2), (0, 0)), mode="reflect")
    shifts = [padded[top : top + 16, left : left + 16] for top in range(5) for left in range(5)]
    for flip, expected in ((False, shifts), (True, shifts + [view[:, ::-1] for view in shifts])):
        views = Views([*mirror(flip), Shift()], RandAugment(2), resize_first=True)
        found = {views.draw(PIXELS, seed, strong=False)[0].tobytes() for seed in range(600)}
        assert found == {view.tobytes() for view in expected}


def test_the_cutout_is_gray_and_at_most_half_the_side():
    views = Views([], RandAugment(0), resize_first=True)
    sides = []
    for seed in range(200):
        strong = views.draw(PIXELS, seed, strong=True)[1]
        changed = (strong != PIXELS).any(2)
        assert (strong[changed] == GRAY).all()
        sides.append(max(changed.any(0).sum(), changed.any(1).sum()))
    assert set(sides) == set(range(9))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_keeps_the_shape_and_changes_the_image(name, channels, monkeypatch):
    def strong_views(operation):
        monkeypatch.setattr("lowland.common.data.views.augment.OPERATIONS", {operation: OPERATIONS[operation]})
        transform = RandAugment(1)
        return np.stack([transform.set_random_seed(s) or transform(image=pixels)["image"] for s in range(20)])

    pixels = np.random.default_rng(0).integers(0, 100, (32, 32, channels), dtype=np.uint8)
    found = strong_views(name)
    assert found.shape == (20, 32, 32, channels)
    assert np.array_equal(found, strong_views("identity")) == (name == "identity" or (name, channels) == ("color", 1))


@pytest.mark.parametrize(("balanced", "rare_share"), [("false", 0.1), ("true", 0.5)])
def test_balanced_sampling_draws_a_rare_class_as_often_as_a_common_one(balanced, rare_share, tmp_path):
    write_images(tmp_path, ["common"], count=18), write_images(tmp_path, ["rare"], count=2)
    overrides = (f"data.source={tmp_path}", "data.labels=null", "batch_size=180", f"data.balanced={balanced}")
    _, (batch,) = make_step(*tiny("ssl", "erm", *overrides))
    assert batch.labels.float().mean() == pytest.approx(rare_share)


def test_a_users_pipeline_replaces_the_weak_view_and_follows_the_seed():
    def drawn(pipeline):
        experiment = make_experiment("ssl/digits", f"data.augment={pipeline}")
        views = batches_for(experiment, Preprocessing(16, (0.5,) * 3, (0.5,) * 3)).view_loader.pipelines
        return [views.draw(PIXELS, seed, strong=False)[0].tobytes() for seed in range(12)]

    assert set(drawn("[]")) == {PIXELS.tobytes()}
    either = "[{OneOf: {p: 1, transforms: [VerticalFlip, {InvertImg: {p: 0.5}}]}}]"
    assert set(drawn(either)) == {PIXELS[::-1].tobytes(), (255 - PIXELS).tobytes()}
    assert drawn(either) == drawn(either)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("[Rotat]", "Did you mean 'Rotate'"),
        ("[{Rotate: {limt: 3}}]", "limt"),
        ("[{Rotate: {p: 7}}]", "less than or equal to 1"),
        ("[Normalize]", "remove Normalize"),
        ("[{Rotate: {}, Blur: {}}]", "one name with its arguments"),
        ("[{RandomCrop: {height: 99, width: 99}}]", "Cannot make a view of row"),
    ],
)
def test_a_bad_pipeline_is_refused_before_training(pipeline, message, refusal, tmp_path):
    assert message in refusal("train", *tiny("ssl", "erm", f"data.augment={pipeline}"), "--out", tmp_path / "run")


@pytest.mark.parametrize("overrides", [[], ["data.augment=[]"]], ids=["on the device", "in a worker"])
def test_an_image_that_fails_later_is_named_without_a_traceback(overrides, tmp_path):
    experiment = make_experiment(
        *tiny("ssl", "erm", f"data.source={write_images(tmp_path, ['cat', 'dog'])}", "data.labels=null", *overrides)
    )
    (tmp_path / "dog/003.png").unlink()
    with pytest.raises(InputError, match=r"^Cannot make a view of \S+dog/003.png: .*suits it.$"):
        list(trial_step(experiment, CPU)[1].load(range(3), CPU, workers=1))


@pytest.mark.parametrize(
    ("task", "method", "more"),
    [
        ("ssl", "fixmatch", "data.flip=true"),
        ("ssl", "fixmatch", "data.augment=[D4]"),
        ("ssl", "simclr", "data.flip=true"),
        ("domaingen", "fixmatch", "data.views=workers"),
        ("domaingen", "fixmatch", "data.views=device"),
    ],
)
@pytest.mark.parametrize("size", [(12, 20), (80, 66)])
def test_every_view_has_the_height_and_width_that_were_asked_for(task, method, more, size):
    _, (batch,) = make_step(*tiny(task, method, more, f"data.image_size={list(size)}"))
    assert {views.shape[-2:] for views in (*batch.labeled, *batch.weak, *batch.strong)} == {size}


def test_torchvisions_strong_views_follow_the_seed_and_have_no_cutout():
    experiment, state = (
        make_experiment("ssl/digits", "data.strong=torchvision", "data.strong_ops=1"),
        torch.get_rng_state(),
    )
    views, flat = (
        batches_for(experiment, Preprocessing(16, (0.5,) * 3, (0.5,) * 3)).view_loader.pipelines,
        np.full_like(PIXELS, 200),
    )
    first, again = ([views.draw(flat, seed, strong=True)[1].tobytes() for seed in range(100)] for _ in range(2))
    assert first == again
    assert torch.equal(state, torch.get_rng_state())
    assert set(b"".join(first)) == {0, 55, 140, 200, 255}  # filled, solarized, darker, as it was, and brighter
