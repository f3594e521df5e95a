"""Reads every image once before training, to hash it and to name those that cannot be decoded."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from typing import NamedTuple

import numpy as np

from lowland.common.data.decoding import decode, fault_of
from lowland.common.data.images import Images, Rows
from lowland.common.utils import hardware
from lowland.common.utils.progress import progress
from lowland.common.utils.stored import FORMAT, cache_folder, replacing

CHUNK = 64
WORTH_CACHING = 1000


class Scan(NamedTuple):
    hashes: Rows
    faults: dict[int, str]
    """Why each unreadable row is so."""


def scan(images: Images) -> Scan:
    """A large set's scan is cached until one of its files changes, since each run of a sweep asks for it."""
    stamp = images.stamp()
    if stamp is None:
        return Scan(np.array([_hash(images.stored(row)) for row in range(len(images))], np.int64), {})
    if len(images) < WORTH_CACHING:
        return _decode_all(images)
    cache = cache_folder()
    path = cache / f"scan-{FORMAT}-{hashlib.sha256(stamp.encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError):
        hashes, faults = json.loads(path.read_bytes())
        return Scan(np.array(hashes, np.int64), dict(faults))
    result = _decode_all(images)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps([result.hashes.tolist(), list(result.faults.items())]).encode())
    return result


def _decode_all(images: Images) -> Scan:
    result = Scan(np.zeros(len(images), np.int64), {})

    def read(start: int) -> int:
        rows = range(start, min(start + CHUNK, len(images)))
        for row in rows:
            try:
                content = images.stored(row)
                result.hashes[row] = _hash(content)
                decode(BytesIO(content), at_least=1)
            except Exception as error:  # a decoder may raise anything at a damaged file
                result.faults[row] = fault_of(error)
        return len(rows)

    with progress("checking images", len(images), "images") as bar, ThreadPoolExecutor(hardware.cores()) as pool:
        for count in pool.map(read, range(0, len(images), CHUNK)):
            bar.advance(count)
    return result


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
