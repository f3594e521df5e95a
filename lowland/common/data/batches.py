"""The labeled/unlabeled loader pair.

A batch is a function of the seed and the step, and an image's views of its position as well. So workers change
nothing, and a resumed run needs no stored position.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lowland.common.data.catalog import Catalog
from lowland.common.data.images import Rows
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.errors import InputError
from lowland.common.interruption import ignore_signals
from lowland.common.randomness import seed_for
from lowland.common.team import Team

if TYPE_CHECKING:
    from lowland.common.data.augment import Views


class Batch(NamedTuple):
    """Each list has one tensor of images for each domain. A batch never holds a hidden label.

    The images are this process's share, but the labels and rows are those of the whole batch, as logits are.
    """

    labeled: list[Tensor]
    labels: Tensor
    """Class indices, or, after the refiner, a distribution for each image."""
    weak: list[Tensor]
    strong: list[Tensor]
    unlabeled_rows: Tensor


class Stream:
    """An endless run through `rows`, shuffled afresh on each lap, `size` at a time."""

    def __init__(self, rows: Rows, size: int, seed: int) -> None:
        self.rows = rows
        self.size = size
        self.seed = seed
        self._lap, self._order = -1, rows

    def at(self, step: int) -> Rows:
        laps, places = np.divmod(np.arange(step * self.size, (step + 1) * self.size), len(self.rows))
        return np.concatenate([self._shuffled(lap)[places[laps == lap]] for lap in np.unique(laps)])

    def _shuffled(self, lap: int) -> Rows:
        if lap != self._lap:
            self._lap, self._order = lap, np.random.default_rng(seed_for(self.seed, "lap", lap)).permutation(self.rows)
        return self._order


def evened_out(rows: Rows, labels: Rows) -> Rows:
    """`rows`, with those of each class repeated until it is as common as the commonest."""
    classes, counts = np.unique(labels[rows], return_counts=True)
    return np.concatenate([np.resize(rows[labels[rows] == label], counts.max()) for label in classes])


class Batches:
    def __init__(
        self,
        catalog: Catalog,
        preprocessing: Preprocessing,
        views: "Views",
        labeled: Sequence[Stream],
        unlabeled: Sequence[Stream],
        strong: bool,
        team: Team,
    ) -> None:
        self.catalog = catalog
        self.preprocessing = preprocessing
        self.views = views
        self.labeled = labeled
        self.unlabeled = unlabeled
        self.strong = strong
        self.team = team

    @property
    def images_per_step(self) -> int:
        return sum(stream.size for stream in (*self.labeled, *self.unlabeled))

    def __getitem__(self, step: int) -> Batch:
        """The step's batch as bytes on the CPU, shaped [N, H, W, C]."""
        unlabeled = [self._views(stream, step, self.strong) for stream in self.unlabeled]
        return Batch(
            labeled=[self._views(stream, step, strong=False)[0] for stream in self.labeled],
            labels=torch.from_numpy(self.catalog.labels[_rows(self.labeled, step)]),
            weak=[views[0] for views in unlabeled],
            strong=[views[1] for views in unlabeled if self.strong],
            unlabeled_rows=torch.from_numpy(_rows(self.unlabeled, step)),
        )

    def load(self, steps: range, device: torch.device, workers: int) -> Generator[Batch]:
        """The batches of `steps`, ready for the model."""
        for batch in prefetch(self, steps, device, workers):
            labeled, weak, strong = (
                [self.preprocessing.inputs(pixels, device) for pixels in views]
                for views in (batch.labeled, batch.weak, batch.strong)
            )
            labels, rows = (tensor.to(device, non_blocking=True) for tensor in (batch.labels, batch.unlabeled_rows))
            yield Batch(labeled, labels, weak, strong, rows)

    def _views(self, stream: Stream, step: int, strong: bool) -> list[Tensor]:
        rows, drawn = stream.at(step), []
        for position in self.team.share(len(rows)):
            try:
                image = self.catalog.images.open(rows[position], at_least=2 * self.preprocessing.size)
                pixels = self.preprocessing.pixels(image, self.views.resize_first)
                drawn.append(self.views.draw(pixels, seed_for(stream.seed, "views", step, position), strong))
            except Exception as error:  # a user's transform may raise anything
                raise InputError(
                    f"Cannot make a view of {self.catalog.name_of(rows[position])}: {str(error).strip():.300}. "
                    "Check that the file is still there, and that any data.augment suits it."
                ) from error
        return [torch.from_numpy(np.stack(view)) for view in zip(*drawn, strict=True)]


class _ReturningErrors:
    """A DataLoader would bury a worker's message in a traceback."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.source[key]
        except InputError as error:
            return error


def prefetch(source: Any, keys: Sequence[Any], device: torch.device, workers: int) -> Iterator[Any]:
    """`source[key]` for each key, made ahead of time by `workers` processes."""
    # With a generator of its own, the loader does not draw from torch's global one.
    loader: DataLoader[Any] = DataLoader(
        _ReturningErrors(source),  # type: ignore[arg-type]
        batch_size=None,
        sampler=keys,
        num_workers=min(workers, len(keys)),
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
        worker_init_fn=ignore_signals,
    )
    results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, InputError):
                raise result
            yield result
    except (ConnectionError, EOFError) as error:  # it died while handing a batch over, before torch could notice
        raise RuntimeError("DataLoader worker exited unexpectedly") from error
    finally:
        if loader.num_workers:  # Python's own way to end them, at exit, is a signal that they ignore
            results._shutdown_workers()


def _rows(streams: Sequence[Stream], step: int) -> Rows:
    return np.array([row for stream in streams for row in stream.at(step)], dtype=np.int64)
