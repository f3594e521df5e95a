"""Gets pixels to a model in time: workers or threads decode ahead, and the store keeps what they have decoded."""

import math
import struct
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from operator import length_hint
from typing import Any, NamedTuple, TypeVar

import numpy as np
import PIL
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, get_worker_info

from lowland.data.decoding import DECODING
from lowland.data.images import Rows
from lowland.data.preprocessing import Preprocessing, sides, to_image
from lowland.data.table import ImageTable
from lowland.utils.messages import InputError, TrainingError
from lowland.utils.process import ignore_signals
from lowland.utils.store import Store

K = TypeVar("K")
T = TypeVar("T")
HEADER = struct.Struct("<II")  # the image's own height and width


class _ReturningErrors:
    """A DataLoader would bury a worker's message in a traceback."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self.make = make

    def __getitem__(self, key: Any) -> Any:
        try:
            result = self.make(key)
        except InputError as error:
            return error
        try:  # the queue would do this in a thread, whose failure leaves the run waiting for ever
            return tree_map_only(Tensor, Tensor.share_memory_, result) if get_worker_info() else result
        except RuntimeError:
            return TrainingError(
                "The shared memory in /dev/shm is too small for the loader workers' batches. Give the container more, "
                "as with --shm-size=8g, or add workers=0 to the same command."
            )


def prefetch(make: Callable[[K], T], keys: Iterable[K], device: torch.device, workers: int) -> Generator[T]:
    """`make(key)` for each key, made ahead of time by `workers` processes, and pinned for a GPU."""
    workers = min(workers, length_hint(keys, workers))
    # With a generator of its own, the loader does not draw from torch's global one.
    loader: DataLoader[Any] = DataLoader(
        _ReturningErrors(make),  # type: ignore[arg-type]
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        # A launched process would spawn them, and each would import torch and copy the data at every evaluation.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
        worker_init_fn=ignore_signals,
    )
    results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, InputError | TrainingError):
                raise result
            yield result
    except (ConnectionError, EOFError) as error:  # it died while handing a batch over, before torch could notice
        raise RuntimeError("DataLoader worker exited unexpectedly") from error
    finally:
        if loader.num_workers:  # Python's own way to end them, at exit, is a signal that they ignore
            results._shutdown_workers()


def in_threads(make: Callable[[K], T], keys: Iterable[K], ahead: int = 0) -> Generator[T]:
    """`make(key)` for each key, by as many threads as torch has. They keep busy, or work so many keys `ahead`."""
    threads, pending = torch.get_num_threads(), deque[Future[T]]()
    with ThreadPoolExecutor(threads) as pool:
        for key in keys:
            pending.append(pool.submit(make, key))
            if len(pending) > max(threads, ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Decoded(NamedTuple):
    pixels: Tensor
    """[N, H, W, C] bytes."""
    sizes: Tensor
    """[N, 2], each image's height and width before it was resized."""


class PixelCache:
    def __init__(self, table: ImageTable, preprocessing: Preprocessing, side: int | None = None) -> None:
        """Images get the model's size. Given a `side`, they only shrink, to fit the top left corner of that square."""
        self.table = table
        self.preprocessing = preprocessing
        self.side = side
        self.shape = *sides(side or preprocessing.size), preprocessing.channels
        made_with = DECODING, PIL.__version__, table.pixel_range, preprocessing, preprocessing.resize, side
        self.store = Store("pixels", *made_with, new_bytes=len(table.hashes) * math.prod(self.shape))

    def read(self, rows: Rows) -> Decoded:
        """Returns the images of `rows`, and decodes those that the store lacks."""
        keys = self.table.hashes[rows].tolist()
        entries = self.store.read(keys)
        new = {key: self._decode(row) for key, row in zip(keys, rows.tolist(), strict=True) if key not in entries}
        self.store.write(new)
        entries |= new

        sizes = np.array([HEADER.unpack_from(entries[key]) for key in keys], np.int64).reshape(-1, 2)
        # No larger than the batch needs, since these bytes are copied three more times on their way to a GPU.
        size = min(self.side, int(sizes.max(initial=1))) if self.side else self.preprocessing.size
        pixels = np.zeros((len(rows), *sides(size), self.preprocessing.channels), np.uint8)
        for into, key, own_size in zip(pixels, keys, sizes.tolist(), strict=True):
            shape = self._kept_shape(*own_size)
            into[: shape[0], : shape[1]] = np.ndarray(shape, np.uint8, entries[key], HEADER.size)
        return Decoded(torch.from_numpy(pixels), torch.from_numpy(sizes))

    def _kept_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (min(height, self.side), min(width, self.side), self.shape[2]) if self.side else self.shape

    def _decode(self, row: int) -> bytes:
        with self.table.naming_faults(row):
            image = self.table.images.open(row, at_least=2 * self.preprocessing.longer_side)
            if self.side and self.preprocessing.resize == "pad":
                image = self._padded(image, self.side)
            size = image.height, image.width
            if self.side and max(size) > self.side:
                height, width, _ = self._kept_shape(*size)
                image = image.resize((width, height), Image.Resampling.BOX)
            return HEADER.pack(*size) + self.preprocessing.pixels(image, resize=not self.side).tobytes()

    def _padded(self, image: Image.Image, side: int) -> Image.Image:
        """Gives the image the borders that it has when it is scored, so that its crops show them too."""
        height, width = (own * side // self.preprocessing.longer_side for own in sides(self.preprocessing.size))
        return to_image(replace(self.preprocessing, size=(height, width)).pixels(image))
