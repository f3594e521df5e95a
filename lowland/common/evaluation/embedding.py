"""Features of images, with a cache on the disk, so that a trunk sees each image once for all runs."""

import hashlib
import zipfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor, nn

from lowland.common.data.images import Rows
from lowland.common.data.pixel_cache import DECODING
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.table import ImageTable
from lowland.common.evaluation.outputs import EvalLoader
from lowland.common.models.heads import with_head
from lowland.common.models.lora import merged
from lowland.common.models.running import evaluating
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.common.utils.progress import progress
from lowland.common.utils.stored import FORMAT, cache_folder, replacing

IMAGES_A_FILE = 256  # the most that an interruption loses


class Embedding:
    """The cache knows an image by its content, so it serves any source, split or order that has the image."""

    def __init__(self, model: nn.Module, head: str, preprocessing: Preprocessing) -> None:
        self.trunk = with_head(model, head, nn.Identity())
        self.preprocessing = preprocessing
        self.device = next(model.parameters()).device

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((DECODING, self.preprocessing)).encode())
        for name, weight in sorted(merged(self.trunk.state_dict()).items()):
            digest.update(name.encode() + weight.cpu().flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:32]

    @cached_property
    def sample(self) -> Tensor:
        """The features of one fixed image. They tell apart two trunks whose weights are the same, but not the code."""
        noise = torch.randn(2, *self.preprocessing.shape, generator=torch.Generator().manual_seed(0))
        with evaluating([self.trunk]):
            return self.trunk(noise.to(self.device))[0].float().cpu()

    @property
    def folder(self) -> Path:
        return cache_folder() / f"features-{FORMAT}-{self.fingerprint}"

    def of(
        self, table: ImageTable, rows: Rows, workers: int, distributed: DistributedContext = SINGLE_PROCESS
    ) -> Tensor:
        """On the CPU. Each process works out its share."""
        hashes, first, places = np.unique(table.hashes[rows], return_index=True, return_inverse=True)
        features, share = torch.zeros(len(hashes), len(self.sample)), distributed.shard(len(hashes))
        own = slice(share.start, share.stop)
        # Through the group that can wait for long, since one process may find in its cache what another lacks.
        distributed.run_on_all(lambda: self._fill(features[own], table, rows[first[own]], workers))
        return distributed.all_reduce(features)[places]

    def missing(self, hashes: Rows) -> Rows:
        hashes = np.unique(hashes)
        return hashes[self._read(torch.empty(len(hashes), len(self.sample)), hashes)]

    def _fill(self, features: Tensor, table: ImageTable, rows: Rows, workers: int) -> None:
        missing = np.flatnonzero(self._read(features, table.hashes[rows]))
        views, done, saved = EvalLoader(table.images, self.preprocessing), 0, 0
        with evaluating([self.trunk]), progress("embedding", len(missing), "images") as bar:
            for images in views.load(rows[missing], self.device, workers):
                features[missing[done : done + len(images)]] = self.trunk(images).float().cpu()
                done += len(images)
                bar.advance(len(images))
                if done - saved >= IMAGES_A_FILE or done == len(missing):
                    self._write(features[missing[saved:done]], table.hashes[rows[missing[saved:done]]])
                    saved = done

    def _read(self, features: Tensor, hashes: Rows) -> np.ndarray:
        """Fills in what the cache has of the sorted `hashes`, and returns a mask of the rest."""
        missing = np.ones(len(hashes), bool)
        for path in sorted(self.folder.glob("*.npz")):
            # A zip file has checksums, so what is damaged is embedded again.
            with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
                _, ours, theirs = np.intersect1d(hashes, stored["hashes"], assume_unique=True, return_indices=True)
                off = np.linalg.norm(stored["sample"] - self.sample.numpy())
                if missing[ours].any() and off <= 0.01 * self.sample.norm():  # a GPU's convolutions round that much
                    features[ours], missing[ours] = torch.from_numpy(stored["features"][theirs]), False
        return missing

    def _write(self, features: Tensor, hashes: Rows) -> None:
        with suppress(OSError):  # with no room for a cache, the next run is only slower
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
            with replacing(self.folder / f"{uuid4().hex}.npz") as file:
                np.savez(file, hashes=hashes, features=features.numpy(), sample=self.sample.numpy())
