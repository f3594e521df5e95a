"""The views that are made on the device, each transform against albumentations'."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp

import lowland
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.views import operations
from lowland.common.data.views.augment import A, WorkerViewLoader, crop_and_jitter
from lowland.common.data.views.batched import CROP_DRAWS, JITTERS, crop_boxes, resized
from lowland.common.data.views.device import DeviceViewLoader
from lowland.common.data.views.resident import ResidentViewLoader
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.recipes import load_recipe
from tests.helpers import (
    CPU,
    batches_for,
    domain_folders,
    fail_before,
    make_experiment,
    same_bits,
    tiny,
    weights_of,
    write_images,
)
from tests.test_invariants import Operations


def photo(height, width, channels=3, seed=0):
    blobs = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return np.array(Image.fromarray(blobs).resize((width, height)))[..., :channels].copy()


def gap(ours, theirs):
    return np.abs(np.asarray(ours).astype(int) - np.atleast_3d(theirs))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize(
    ("top", "left", "height", "width", "largest"),
    [(0, 0, 48, 48, 1), (3, 1, 43, 46, 1), (9, 12, 31, 36, 1), (5, 7, 40, 40, 0), (2, 3, 44, 35, 12)],
    ids=["all", "shrunk", "enlarged", "as it is", "both, where OpenCV takes neither way exactly"],
)
def test_a_crop_is_resized_and_mirrored_alike(top, left, height, width, largest, mirrored, channels):
    store = np.stack([photo(48, 48, channels, seed) for seed in range(3)])
    box = np.array([[top, left]]), np.array([[height, width]])
    (ours,) = resized(torch.tensor(store), np.array([2]), *box, np.array([mirrored]), 40)
    theirs = crop_and_jitter(40, False, channels)[0].apply(store[2], (left, top, left + width, top + height))
    differences = gap(ours, A.HorizontalFlip().apply(np.atleast_3d(theirs)) if mirrored else theirs)
    assert differences.max() <= largest
    assert differences.mean() < 2


@pytest.mark.parametrize("size", [(227, 227), (300, 400), (90, 300), (50, 9)])
def test_the_boxes_have_the_same_law(size):
    crop = crop_and_jitter(40, False, 3)[0]
    crop.set_random_seed(0)
    corners = np.array([crop.get_params_dependent_on_data({"shape": size}, {})["crop_coords"] for _ in range(3000)])
    starts, lengths = crop_boxes(np.tile(size, (3000, 1)), np.random.default_rng(0).random((3000, CROP_DRAWS - 1)))
    for ours, theirs in zip(np.hstack([starts, starts + lengths]).T, corners.T[[1, 0, 3, 2]], strict=True):
        assert ks_2samp(ours, theirs, method="asymp").pvalue > 1e-3
    assert (starts + lengths <= size).all()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("change", [-0.3, -0.1, 0.2, 0.3])
@pytest.mark.parametrize("name", JITTERS)
def test_each_change_of_color(name, change, channels):
    image, index = photo(32, 32, channels), JITTERS.index(name)
    factors = [1 + change] * 3 + [change]
    theirs = crop_and_jitter(32, False, 3)[1].apply(image.copy(), *factors, order=[index])
    differences = gap(operations.apply(name, torch.tensor(image)[None], torch.tensor([change]))[0], theirs)
    # OpenCV has 180 hues, and one of them is up to 8 levels of a channel.
    assert differences.max() <= (12 if "hue" in name else 1)
    assert differences.mean() < (1.5 if "hue" in name else 0.1)


def test_gray():
    image = photo(32, 32)
    assert (
        gap(
            operations.apply("gray", torch.tensor(image)[None], torch.zeros(1))[0], A.ToGray(p=1)(image=image)["image"]
        ).max()
        <= 1
    )


@pytest.mark.parametrize(("task", "size"), [("domaingen", 24), ("ssl", 66)])
def test_whole_views_have_the_workers_statistics(task, size, tmp_path):
    for folder in domain_folders():
        (tmp_path / folder).mkdir(parents=True)
        for seed in range(5):  # some are shrunk on their way into the cache, and some are not
            image = photo(20 + 9 * seed, 26 + 7 * seed, seed=seed) * np.array([1, 0.6, 0.3])
            image[:, :9] //= 3
            Image.fromarray(image.astype(np.uint8)).save(tmp_path / folder / f"{seed}.png")

    def statistics(views):
        data = f"data.source={tmp_path}", "data.layout=domain/class", f"data.image_size={size}", f"data.views={views}"
        experiment = make_experiment(
            f"{task}/digits", "method=fixmatch", "data.labels=2", "data.flip=true", "batch_size=30", *data
        )
        batches = list(batches_for(experiment, Preprocessing(size, (0,) * 3, (1,) * 3)).load(range(8), CPU, 0))
        for kind in ("weak", "strong"):
            images = torch.cat([view for batch in batches for view in getattr(batch, kind)])
            yield from images.mean((2, 3)).T
            yield from (images.std((1, 2, 3)), images.std(1).mean((1, 2)), images[..., : size // 3].mean((1, 2, 3)))

    for ours, theirs in zip(statistics("device"), statistics("workers"), strict=True):
        assert ks_2samp(ours, theirs).statistic < 0.1


@pytest.mark.parametrize(("task", "size"), [("domaingen", 12), ("ssl", 66)])
def test_views_depend_neither_on_workers_nor_on_processes_and_read_nothing_back(task, size):
    experiment = make_experiment(
        *tiny(task, "fixmatch", "data.views=device", f"data.image_size={size}", "batch_size=6")
    )
    preprocessing = Preprocessing(size, (0.5,), (0.5,))
    with Operations() as operations:
        whole = list(batches_for(experiment, preprocessing).load(range(4), CPU, workers=2))[3]
    assert not set(operations.reads) - {torch.ops.aten._local_scalar_dense.default}
    assert len(operations.reads) <= 2  # the DataLoader's seed
    shares = [
        next(batches_for(experiment, preprocessing, DistributedContext(rank, 3)).load(range(3, 4), CPU, 0))
        for rank in range(3)
    ]
    for kind in ("labeled", "weak", "strong"):
        by_domain = zip(*(getattr(share, kind) for share in shares), strict=True)
        assert all(map(torch.equal, map(torch.cat, by_domain), getattr(whole, kind)))


@pytest.mark.parametrize(
    ("arguments", "on_a_gpu"),
    [
        (("domaingen", "erm"), DeviceViewLoader),
        (("ssl", "erm", "data.image_size=65"), DeviceViewLoader),
        (("ssl", "erm"), ResidentViewLoader),
        (("domaingen", "erm", "data.views=workers"), WorkerViewLoader),
        (("domaingen", "erm", "data.augment=[]"), WorkerViewLoader),
        (("domaingen", "simclr"), WorkerViewLoader),
    ],
)
def test_auto_takes_the_device_only_on_a_gpu(arguments, on_a_gpu):
    experiment = make_experiment(*tiny(*arguments))
    preprocessing = Preprocessing(experiment.settings.data.image_size, (0.5,), (0.5,))
    assert isinstance(batches_for(experiment, preprocessing, SINGLE_PROCESS, gpu=True).view_loader, on_a_gpu)
    assert not isinstance(
        batches_for(experiment, preprocessing, SINGLE_PROCESS, gpu=False).view_loader, DeviceViewLoader
    )


def test_a_run_keeps_its_views_wherever_it_resumes_and_an_old_one_keeps_the_workers(tmp_path, monkeypatch, refusal):
    images = write_images(tmp_path / "images", domain_folders())
    arguments = tiny("domaingen", "erm", f"data.source={images}", "data.test_domain=art", "data.labels=4")
    lowland.train(*arguments, "data.views=device", out=tmp_path / "whole")
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt, patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*arguments, "data.views=device", out=tmp_path / "resumed")
    lowland.train(*arguments, out=tmp_path / "resumed")
    assert same_bits(weights_of(tmp_path / "whole"), weights_of(tmp_path / "resumed"))

    config = tmp_path / "whole/config.yaml"
    config.write_text(config.read_text().replace("  views: device\n", "").replace("format: 2", "format: 1"))
    assert load_recipe(str(config)).settings.data.views == "workers"
    assert "Only workers" in refusal(
        "train", *arguments, "data.views=device", "data.augment=[]", "--out", tmp_path / "no"
    )
