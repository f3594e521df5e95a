import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from lowland.utils import store
from lowland.utils.store import Store

ENTRIES = {key: bytes([key % 251]) * 3000 for key in range(-20, 20)}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "what? a #folder"))


def filled(*made_with):
    Store("test", *made_with).write(ENTRIES)
    return Store("test", *made_with)


def test_entries_are_found_again_by_their_keys_and_only_by_their_owner():
    assert filled(1).read([*range(-1000, 0), 2**63 - 1]) == {key: ENTRIES[key] for key in range(-20, 0)}
    assert Store("test", 2).read([1]) == {}
    assert filled(1).path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("seed", range(30))
def test_damage_gives_no_wrong_entry_and_the_store_fills_again(seed):
    path, random = filled().path, np.random.default_rng(seed)
    content = bytearray(path.read_bytes())
    if seed % 3 == 0:
        del content[random.integers(len(content)) :]
    for place in random.integers(len(content) if seed % 2 else min(200, len(content)), size=5):
        content[place] ^= 1 << random.integers(8)
    path.write_bytes(content)
    assert Store("test").read(list(ENTRIES)).items() <= ENTRIES.items()
    filled()
    assert filled().read(list(ENTRIES)) == ENTRIES


def test_with_no_folder_it_keeps_nothing():
    folder = filled().path.parent
    shutil.rmtree(folder)
    folder.touch()
    assert filled().read([1]) == {}


def test_those_used_longest_ago_make_room_and_too_large_a_one_stays_empty(monkeypatch):
    stores = [filled(number) for number in range(3)]
    for age, each in zip((1, 3, 2), stores, strict=True):
        os.utime(each.path, (0, 1000 - age))
    size = stores[0].path.stat().st_size
    monkeypatch.setattr(store, "MOST_BYTES", 3 * size)
    Store("test", "new", new_bytes=size)
    huge = Store("test", "huge", new_bytes=4 * size)
    huge.write(ENTRIES)
    assert [each.path.exists() for each in (*stores, huge)] == [True, False, True, False]


def write_one(key):
    Store("test").write({key: ENTRIES[key]})


def test_processes_fill_it_together():
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(write_one, ENTRIES))
    assert Store("test").read(list(ENTRIES)) == ENTRIES
