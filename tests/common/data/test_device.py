"""The views of large images: each transform against albumentations', and the same wherever it is made."""

import colorsys
import random
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp

import lowland
from lowland.common.data.augment import A, PipelineViewLoader
from lowland.common.data.batched import CROP_DRAWS, crop_boxes, resized
from lowland.common.data.loaders import DeviceViewLoader, ResidentViewLoader, WorkerViewLoader
from lowland.common.data.operations import JITTERS, grayscale
from lowland.data.preprocessing import Preprocessing
from lowland.utils.distributed import SINGLE_PROCESS, DistributedContext
from tests.common.data.reference import pil_rand_augment, pil_shift
from tests.common.test_invariants import Operations
from tests.helpers import CPU, batches_for, make_experiment, same_bits, tiny, weights_of
from tests.inputs import domain_folders, write_images


def photo(height, width, channels=3, seed=0):
    blobs = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return np.array(Image.fromarray(blobs).resize((width, height)))[..., :channels].copy()


def write_photos(root):
    """Some are shrunk on their way into the cache, and some are not."""
    photos = [(photo(20 + 9 * seed, 26 + 7 * seed, seed=seed) * [1, 0.6, 0.3]).astype(np.uint8) for seed in range(5)]
    for image in photos:
        image[:, :9] //= 3
    for folder in domain_folders():
        (root / folder).mkdir(parents=True)
        for index, image in enumerate(photos):
            Image.fromarray(image).save(root / folder / f"{index}.png")
    return photos


def photo_batches(root, task, size, *overrides, distributed=SINGLE_PROCESS):
    data = f"data.source={root}", "data.layout=domain/class", "data.labels=2", "data.flip=true"
    experiment = make_experiment(f"{task}/digits", "method=fixmatch", *data, *overrides)
    return batches_for(experiment, Preprocessing(size, (0,) * 3, (1,) * 3), distributed)


def random_crop(size):
    return A.RandomResizedCrop((size, size), (0.7, 1.0), (3 / 4, 4 / 3), area_for_downscale="image")


def planes_of(image):
    return torch.tensor(image).permute(2, 0, 1)[None].float()


def gap(planes, theirs):
    return np.abs(planes[0].round().permute(1, 2, 0).numpy() - np.atleast_3d(theirs))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize(
    ("top", "left", "height", "width", "largest"),
    [(0, 0, 48, 48, 1), (3, 1, 43, 46, 1), (9, 12, 31, 36, 1), (5, 7, 40, 40, 0), (2, 3, 44, 35, 12)],
    ids=["all", "shrunk", "enlarged", "as it is", "both, where OpenCV takes neither way exactly"],
)
def test_a_crop_is_resized_and_mirrored_alike(top, left, height, width, largest, mirrored, channels):
    store = np.stack([photo(48, 48, channels, seed) for seed in range(3)])
    starts, lengths = np.tile([top, left], (3, 1)), np.tile([height, width], (3, 1))
    ours = resized(torch.tensor(store), starts, lengths, np.array([False, True, mirrored]), 40)[2:]
    theirs = random_crop(40).apply(store[2], (left, top, left + width, top + height))
    differences = gap(ours, A.HorizontalFlip().apply(np.atleast_3d(theirs)) if mirrored else theirs)
    assert differences.max() <= largest
    assert differences.mean() < 2


@pytest.mark.parametrize("size", [(227, 227), (300, 400), (90, 300), (50, 9)])
def test_the_boxes_have_the_same_law(size):
    crop = random_crop(40)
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
    image, index = photo(32, 32, channels), list(JITTERS).index(name)
    factors = [1 + change] * 3 + [change]
    theirs = A.ColorJitter().apply(image.copy(), *factors, order=[index])
    differences = gap(JITTERS[name](planes_of(image), torch.full((1, 1, 1, 1), change)), theirs)
    # OpenCV has 180 hues, and one of them is up to 8 levels of a channel.
    assert differences.max() <= (12 if "hue" in name else 1)
    # It also rounds brightness and contrast down.
    assert differences.mean() < {"hue": 1.5, "saturation": 0.1}.get(name, 0.6)


@pytest.mark.parametrize("turn", [-0.3, 0, 0.07, 0.3])
def test_the_hue_turns_as_in_hsv(turn):
    colors = np.array(list(product([0, 1, 90, 200, 255], repeat=3)), np.uint8)
    hsv = [colorsys.rgb_to_hsv(*color) for color in colors.tolist()]
    expected = torch.tensor([colorsys.hsv_to_rgb((hue + turn) % 1, *rest) for hue, *rest in hsv])
    found = JITTERS["hue"](planes_of(colors[None]), torch.full((1, 1, 1, 1), turn))
    torch.testing.assert_close(found[0, :, 0].T, expected.float(), atol=1e-3, rtol=0)


def test_gray():
    image = photo(32, 32)
    assert gap(grayscale(planes_of(image)), A.ToGray(p=1)(image=image)["image"]).max() <= 1


@pytest.mark.parametrize(("task", "size"), [("domaingen", 24), ("ssl", 66)])
def test_whole_views_have_the_statistics_of_those_made_one_by_one(task, size, tmp_path):
    photos = write_photos(tmp_path)
    jitter = A.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.3, hue=0.3, p=1)
    domainbed = A.Compose([random_crop(size), A.HorizontalFlip(p=0.5), jitter, A.ToGray(p=0.1)], seed=0)
    random.seed(0)

    def weak(image):
        if task == "domaingen":
            return domainbed(image=image)["image"]
        return pil_shift(np.array(Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR)))

    def statistics(images):
        yield from images.mean((2, 3)).T
        yield from (images.std((1, 2, 3)), images.std(1).mean((1, 2)), images[..., : size // 3].mean((1, 2, 3)))

    loader = photo_batches(tmp_path, task, size, "batch_size=30")
    batches = list(loader.load(range(8), CPU, 0))
    # The photos that were drawn: the table lists each folder's five in turn.
    drawn = [photos[row % 5] for batch in batches for row in batch.unlabeled_rows.tolist()]
    for kind, make in (("weak", weak), ("strong", lambda image: pil_rand_augment(weak(image)))):
        ours = torch.cat([view for batch in batches for view in getattr(batch, kind)])
        theirs = torch.cat([planes_of(make(image).copy()) for image in drawn]) / 255
        for pair in zip(statistics(ours), statistics(theirs), strict=True):
            assert ks_2samp(*pair).statistic < 0.1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("task", "size"), [("domaingen", 24), ("domaingen", (150, 130)), ("ssl", 66)])
def test_workers_and_the_device_make_the_same_views(task, size, device, tmp_path):
    write_photos(tmp_path)

    def made(views, kind, workers):
        batches = photo_batches(tmp_path, task, size, "batch_size=2", f"data.views={views}")
        assert type(batches.view_loader) is kind
        loaded = batches.load(range(3), torch.device(device), workers)
        return torch.cat([view for batch in loaded for view in (*batch.labeled, *batch.weak, *batch.strong)])

    by_workers, by_device = made("workers", WorkerViewLoader, 2), made("device", DeviceViewLoader, 0)
    if device == "cpu":
        assert torch.equal(by_workers, by_device)
    else:  # a rare pixel rounds the other way, which a later operation may enlarge
        assert (by_workers != by_device).float().mean() < 0.01


def test_small_images_get_the_same_views_as_they_would_in_workers(tmp_path, monkeypatch):
    write_photos(tmp_path)
    resident = photo_batches(tmp_path, "ssl", 16)
    monkeypatch.setattr(ResidentViewLoader, "fits", lambda *_: False)
    in_workers = photo_batches(tmp_path, "ssl", 16)
    for ours, theirs in zip(resident.load(range(7), CPU, 0), in_workers.load(range(7), CPU, 0), strict=True):
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [[], ["data.augment=[D4]"], ["data.strong=torchvision"], ["data.augment=[D4]", "data.strong=torchvision"]],
    ids=str,
)
def test_the_workers_views_depend_neither_on_their_number_nor_on_processes(overrides, tmp_path):
    write_photos(tmp_path)
    arguments = tmp_path, "domaingen", 21, "batch_size=3", *overrides
    whole = list(photo_batches(*arguments).load(range(3), CPU, workers=2))[2]
    shares = [
        next(photo_batches(*arguments, distributed=DistributedContext(rank, 3)).load(range(2, 3), CPU, 0))
        for rank in range(3)
    ]
    for kind in ("labeled", "weak", "strong"):
        by_domain = zip(*(getattr(share, kind) for share in shares), strict=True)
        assert all(map(torch.equal, map(torch.cat, by_domain), getattr(whole, kind)))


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
        (("domaingen", "erm", "data.augment=[]"), PipelineViewLoader),
        (("domaingen", "simclr"), PipelineViewLoader),
        (("ssl", "fixmatch", "data.strong=torchvision"), WorkerViewLoader),
    ],
)
def test_auto_takes_the_device_only_on_a_gpu(arguments, on_a_gpu):
    experiment = make_experiment(*tiny(*arguments))
    preprocessing = Preprocessing(experiment.settings.data.image_size, (0.5,), (0.5,))
    assert isinstance(batches_for(experiment, preprocessing, SINGLE_PROCESS, gpu=True).view_loader, on_a_gpu)
    assert not isinstance(
        batches_for(experiment, preprocessing, SINGLE_PROCESS, gpu=False).view_loader, DeviceViewLoader
    )


def test_where_the_views_are_made_changes_no_run(tmp_path):
    images = write_images(tmp_path / "images", domain_folders())
    arguments = tiny("domaingen", "fixmatch", f"data.source={images}", "data.test_domain=art", "data.labels=4")
    lowland.train(*arguments, "data.views=device", out=tmp_path / "device")
    lowland.train(*arguments, "data.views=workers", "workers=2", out=tmp_path / "workers")
    assert same_bits(weights_of(tmp_path / "device"), weights_of(tmp_path / "workers"))


@pytest.mark.parametrize("override", ["data.augment=[]", "data.strong=torchvision", "method=simclr"])
def test_the_device_refuses_what_only_workers_make(override, tmp_path, refusal):
    assert "Only workers" in refusal("train", *tiny("ssl", "erm", "data.views=device", override), "--out", tmp_path)
