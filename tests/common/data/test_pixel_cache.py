import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lowland.common.data import pixel_cache
from lowland.common.data.images import Joined
from lowland.common.data.pixel_cache import PixelCache
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.settings import DataSettings
from lowland.common.data.table import read_table
from tests.helpers import CPU, make_trainer, record_calls, tiny, write_images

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
    assert cache_of().path.stat().st_mode & 0o077 == 0


def test_other_images_or_another_size_get_another_file():
    before = cache_of()
    before.read(ROWS)
    Image.new("RGB", (30, 10), "red").save("images/cat/000.png")
    assert len({before.path, cache_of().path, cache_of(8).path, cache_of(side=9).path}) == 4
    assert_right(cache_of())
    pixels, sizes = cache_of(side=16).read(np.array([0]))
    assert (sizes.tolist(), pixels[0, :, :, 0].count_nonzero(0).tolist()) == ([[10, 30]], [10] * 16)


@pytest.mark.parametrize("damage", ["cut", "zeros", "a byte", "shifted", "deleted"])
def test_a_damaged_file_changes_no_pixel(damage):
    cache = cache_of()
    cache.read(np.arange(12))
    content, size = bytearray(cache.path.read_bytes()), cache.record_bytes
    match damage:
        case "cut":
            del content[-100:]
        case "zeros":
            content[3 * size + 50 : 3 * size + 150] = bytes(100)
        case "a byte":
            content[size - 1] ^= 1
        case "shifted":
            del content[:size]
    cache.path.unlink() if damage == "deleted" else cache.path.write_bytes(content)
    assert_right(cache)


def test_with_a_full_disk_or_no_folder_it_only_decodes(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwritev", full)
    assert_right(cache_of())
    shutil.rmtree("cache")
    Path("cache").touch()
    assert_right(cache_of())


def test_the_files_used_longest_ago_make_room_and_too_large_a_set_has_none(monkeypatch):
    caches = [cache_of(size) for size in (9, 10, 11)]
    for age, cache in zip((1, 3, 2), caches, strict=True):
        cache.read(np.arange(12))
        os.utime(cache.path, (0, 1000 - age))
    monkeypatch.setattr(pixel_cache, "MOST_BYTES", 12 * 3 * (8**2 + 9**2 + 11**2 + 24))
    cache_of(8)
    assert [cache.path.exists() for cache in (*caches, cache_of(40))] == [True, False, True, False]
    assert_right(cache_of(40))


def test_workers_fill_it_for_the_resident_views_and_a_second_run_decodes_nothing(monkeypatch):
    trainer = make_trainer(*tiny("ssl", "fixmatch", "data.source=images", "data.labels=4"))
    batches = trainer.batches(Preprocessing(8, (0,) * 3, (1,) * 3))
    opened = record_calls(monkeypatch, Joined, "open")
    cold, warm = ([batch.strong[0] for batch in batches.load(range(6), CPU, workers)] for workers in (2, 0))
    assert not opened  # in this process
    assert all(map(torch.equal, cold, warm))
