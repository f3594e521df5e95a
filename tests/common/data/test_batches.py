import numpy as np
import pytest
import torch

from lowland.common.data.augment import A, Views
from lowland.common.data.batched import RandAugment
from lowland.common.data.batches import InfiniteSampler
from lowland.common.data.operations import GRAY
from lowland.data.preprocessing import Preprocessing
from lowland.run.stages.train import trial_step
from lowland.utils.messages import InputError
from tests.helpers import CPU, batches_for, make_experiment, make_step, tiny
from tests.inputs import write_images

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


@pytest.mark.parametrize(("method", "cutout"), [("fixmatch", True), ("simclr", False)])
def test_the_strong_view_builds_on_a_users_pipeline(method, cutout, tmp_path):
    source = f"data.source={write_images(tmp_path, ['cat', 'dog'])}"
    overrides = source, "data.labels=2", "data.augment=[{InvertImg: {p: 1}}]", "data.strong_ops=0"
    batch = trial_step(make_experiment(*tiny("ssl", method, *overrides)), CPU)[1][0]
    painted = batch.strong[0][batch.strong[0] != batch.weak[0]]
    assert set(painted.tolist()) == ({GRAY} if cutout else set())


def test_an_objective_may_bring_a_strong_transform_of_its_own():
    weak, strong = Views([A.VerticalFlip(p=1)], A.InvertImg(p=1), resize_first=True).draw(PIXELS, 0, strong=True)
    assert np.array_equal(weak, PIXELS[::-1])
    assert np.array_equal(strong, 255 - weak)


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
def test_an_image_that_fails_later_is_named_without_a_traceback(overrides, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))  # the shared one may hold these pixels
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


@pytest.mark.parametrize("channels", [1, 3])
def test_torchvisions_strong_views_follow_the_draws_and_have_no_cutout(channels):
    rand_augment, state = RandAugment("torchvision", 1), torch.get_rng_state()
    first, again = torch.full((2, 100, 16, 16, channels), 200, dtype=torch.uint8)
    for views in (first, again):
        rand_augment.apply(views, np.random.default_rng(0).random((100, rand_augment.draws)))
    assert torch.equal(first, again)
    assert torch.equal(state, torch.get_rng_state())
    assert first.unique().tolist() == [0, 55, 140, 200, 255]  # filled, solarized, darker, as it was, and brighter


def test_labeled_images_can_have_strong_views_and_those_can_lack_the_cutout():
    def labeled(*keys):
        _, batches = trial_step(make_experiment(*tiny("ssl", "erm", "batch_size=64", "data.strong_ops=0", *keys)), CPU)
        return batches[0].labeled[0]

    weak, cut, whole = labeled(), *(labeled("data.strong_labeled=true", f"data.cutout={on}") for on in (True, False))
    assert (cut[cut != whole] == GRAY).all()
    assert (cut == GRAY).float().mean() > 0.03 > max((each == GRAY).float().mean() for each in (weak, whole))
