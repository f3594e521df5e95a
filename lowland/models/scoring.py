"""Runs models on rows of the table, and scores their answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Protocol, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lowland.data.images import Images, Rows
from lowland.data.loading import in_threads, prefetch
from lowland.data.preprocessing import Preprocessing
from lowland.data.table import ImageTable
from lowland.models.layers import evaluating
from lowland.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.utils.hardware import Precision, at_least_fp32, autocast
from lowland.utils.messages import progress
from lowland.utils.meter import Metrics

Answers = dict[str, Tensor]
"""For each set of images, [2, N]: their true classes, and the predicted ones. A set is named as in the log."""


class Scores(TypedDict):
    accuracy: float | None
    balanced_accuracy: float | None
    class_accuracy: dict[str, float]


def accuracy(answers: Tensor) -> float:
    true, predicted = answers
    return int((true == predicted).sum()) / len(true)


def largest_class(labels: Rows) -> float:
    """Returns the accuracy of always naming the commonest of the labels."""
    return float(np.bincount(labels).max() / len(labels))


def of_role(answers: Answers, role: str) -> Answers:
    return {name: own for name, own in answers.items() if name.split("/")[0] == role}


def mean_accuracy(answers: Answers) -> float | None:
    """Averages over the sets. Each counts the same, whatever its size."""
    return sum(map(accuracy, answers.values())) / len(answers) if answers else None


def scores_of(answers: Answers, classes: list[str]) -> Scores:
    """Scores the sets. A class's accuracy is over all of them together."""
    if not answers:
        return Scores(accuracy=None, balanced_accuracy=None, class_accuracy={})
    each_class = _class_accuracy(torch.cat(list(answers.values()), dim=1), len(classes))
    known = {name: score for name, score in zip(classes, each_class, strict=True) if score is not None}
    return Scores(accuracy=mean_accuracy(answers), balanced_accuracy=fmean(known.values()), class_accuracy=known)


def by_class(answers: Answers, classes: int) -> Metrics:
    """Returns each class's accuracy and its share of the predictions, over the domains of each role together."""
    metrics: Metrics = {}
    for role in ("val", "test"):
        if sets := of_role(answers, role):
            joined = torch.cat(list(sets.values()), dim=1)
            counts = joined[1].bincount(minlength=classes).tolist()
            metrics[f"class_accuracy/{role}"] = _class_accuracy(joined, classes)
            metrics[f"predictions/{role}"] = [count / joined.shape[1] for count in counts]
    return metrics


def _class_accuracy(answers: Tensor, classes: int) -> list[float | None]:
    """Returns each class's accuracy, or None for a class with no image."""
    true, predicted = answers
    sizes, hits = (each.bincount(minlength=classes).tolist() for each in (true, true[true == predicted]))
    return [right / size if size else None for right, size in zip(hits, sizes, strict=True)]


def chunk_size(preprocessing: Preprocessing) -> int:
    """How many images to score at once."""
    return int(np.clip(2**18 * preprocessing.channels // preprocessing.bytes, 32, 256))


class Inputs(Protocol):
    @property
    def precision(self) -> Precision:
        """What a model runs at on these inputs."""

    def load(self, rows: Rows, device: torch.device, workers: int) -> Iterator[Tensor]:
        """What a model takes for `rows`, a chunk at a time."""


@dataclass(frozen=True)
class EvalLoader:
    """Images with no augmentation, a chunk of rows at a time."""

    images: Images
    preprocessing: Preprocessing
    precision: Precision = "fp32"

    def pixels(self, rows: Rows) -> Tensor:
        return torch.from_numpy(np.stack([self.preprocessing.pixels(self.images.open(row)) for row in rows]))

    def load(self, rows: Rows, device: torch.device, workers: int) -> Iterator[Tensor]:
        size = chunk_size(self.preprocessing)
        chunks = [rows[start : start + size] for start in range(0, len(rows), size)]
        workers = min(workers, len(chunks) // 4)  # a process is worth starting only for several chunks
        if workers or not self.images.suits_threads:
            decoded = prefetch(self.pixels, chunks, device, workers)
        else:
            decoded = in_threads(self.pixels, chunks)
        for pixels in decoded:
            yield self.preprocessing.inputs(pixels, device)


def outputs(
    function: Callable[[Tensor], Tensor],
    inputs: Inputs,
    rows: Rows,
    device: torch.device,
    workers: int,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> Tensor:
    """Returns `function` of the images in `rows`, on the CPU. Each process works out its share."""
    share, chunks = distributed.shard(len(rows)), []
    with torch.no_grad(), progress("evaluating", len(share), "images") as bar:
        for images in inputs.load(rows[share] if share else rows[:1], device, workers):  # one gives the shape
            with autocast(device, inputs.precision):
                chunks.append(function(images))
            bar.advance(len(images))
    own = torch.cat(chunks).cpu()
    whole = own.new_zeros(len(rows), own.shape[1])
    whole[share.start : share.stop] = own[: len(share)]
    return distributed.all_reduce(whole)


def shared_outputs(
    model: nn.Module, inputs: Inputs, rows: Rows, workers: int, distributed: DistributedContext = SINGLE_PROCESS
) -> Tensor:
    """Returns the outputs of a model in evaluation mode."""
    with evaluating([model]):
        device = next(model.parameters()).device
        return outputs(lambda images: at_least_fp32(model(images)), inputs, rows, device, workers, distributed)


class Evaluation(NamedTuple):
    answers: Answers
    losses: dict[str, float]
    """Each set's mean cross-entropy."""


def evaluations_of(
    models: list[nn.Module],
    table: ImageTable,
    inputs: Inputs,
    sets: dict[str, Rows],
    workers: int,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> list[Evaluation]:
    """Returns what each model says of each set."""
    if not sets:
        return [Evaluation({}, {}) for _ in models]
    rows, sizes = np.concatenate(list(sets.values())), list(map(len, sets.values()))
    device, labels = next(models[0].parameters()).device, torch.from_numpy(table.labels[rows])
    taken = distributed.shard(len(rows)).start

    def guesses_and_losses(images: Tensor) -> Tensor:  # the logits of many classes would not fit in memory
        nonlocal taken
        true, taken = labels[taken : taken + len(images)].to(device), taken + len(images)
        logits = [at_least_fp32(model(images)) for model in models]
        losses = [cross_entropy(each, true, reduction="none") for each in logits]
        return torch.stack([*(each.argmax(1).to(each.dtype) for each in logits), *losses], dim=1)

    with evaluating(models):
        guesses, losses = outputs(guesses_and_losses, inputs, rows, device, workers, distributed).T.chunk(2)
    return [
        Evaluation(
            dict(zip(sets, torch.stack([labels, guessed.long()]).split(sizes, dim=1), strict=True)),
            {name: of_set.double().mean().item() for name, of_set in zip(sets, loss.split(sizes), strict=True)},
        )
        for guessed, loss in zip(guesses, losses, strict=True)
    ]
