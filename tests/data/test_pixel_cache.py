import numpy as np
import pytest
import torch
from PIL import Image

from lowland.data.images import Joined
from lowland.data.loading import PixelCache
from lowland.data.preprocessing import Preprocessing
from lowland.data.reading import read_table
from lowland.data.settings import DataSettings
from tests.helpers import CPU, batches_for, make_experiment, record_calls, tiny
from tests.inputs import write_images

ROWS = np.array([7, 0, 3, 11])


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_images(tmp_path / "images", ["cat", "dog"])
    monkeypatch.chdir(tmp_path)


def cache_of(size=9, side=None):
    return PixelCache(read_table(DataSettings(source="images")), Preprocessing(size, (0,) * 3, (1,) * 3), side)


def assert_right(cache):
    expected = [cache.preprocessing.pixels(cache.table.images.open(row)) for row in ROWS]
    assert np.array_equal(cache.read(ROWS).pixels, expected)


def test_an_image_is_decoded_when_it_is_first_read_and_never_again(monkeypatch):
    opened = record_calls(monkeypatch, Joined, "open")
    first, again = cache_of().read(ROWS), cache_of().read(ROWS[::-1].copy())
    assert [arguments[1] for arguments, _ in opened] == ROWS.tolist()
    assert torch.equal(first.pixels, again.pixels.flip(0))
    assert again.sizes.tolist() == [[12, 12]] * 4
    assert_right(cache_of())


def test_other_images_or_another_size_are_decoded_anew():
    before = cache_of()
    before.read(ROWS)
    Image.new("RGB", (30, 10), "red").save("images/cat/000.png")
    assert_right(cache_of(8))
    assert_right(cache_of())
    pixels, sizes = cache_of(side=16).read(np.array([0]))
    assert (sizes.tolist(), pixels[0, :, :, 0].count_nonzero(0).tolist()) == ([[10, 30]], [10] * 16)


def test_another_pixel_range_gives_other_pixels():
    Image.fromarray(np.full((9, 9), 1000, np.uint16)).save("images/cat/000.png")
    for white, shade in ((1000, 255), (5000, 51)):
        table = read_table(DataSettings(source="images", pixel_range=[0, white]))
        assert PixelCache(table, Preprocessing(9, (0,), (1,))).read(np.array([0])).pixels.unique().tolist() == [shade]


def test_workers_fill_it_for_the_resident_views_and_a_second_run_decodes_nothing(monkeypatch):
    experiment = make_experiment(*tiny("ssl", "fixmatch", "data.source=images", "data.labels=4"))
    batches = batches_for(experiment, Preprocessing(8, (0,) * 3, (1,) * 3))
    opened = record_calls(monkeypatch, Joined, "open")
    cold, warm = ([batch.strong[0] for batch in batches.load(range(6), CPU, workers)] for workers in (2, 0))
    assert not opened  # in this process
    assert all(map(torch.equal, cold, warm))
