"""FreeMatch (Wang et al., arXiv 2205.07246).

A pseudo-label counts if its confidence reaches the running mean confidence, times its class's running mean probability
over the largest one. With C classes, those means start at 1/C, and each batch updates them before they are used.

The fairness term is Σ a log b. a is the running mean prediction and b the accepted strong views' mean prediction, each
divided by its histogram of predicted classes and normalized. A class that no accepted strong view predicts is left out.
"""

from functools import partial
from typing import Annotated

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.objective import PseudoLabels, Terms
from lowland.common.settings import Around, Decay, OneOf, Share
from lowland.ssl.pseudo_labeling import PseudoLabeling, accept


class FreeMatch(PseudoLabeling):
    """Like fixmatch, with thresholds that follow the model's own confidence, overall and in each class."""

    static = True

    momentum: Annotated[Decay, OneOf((0.9, 0.99, 0.999))] = 0.999
    """The momentum of the running means. A short run needs a lower one."""
    fairness: Annotated[NonNegativeFloat, Around(10)] = 0.001
    """The weight of the fairness term."""
    max_threshold: Share = 1.0
    """A cap on the overall threshold. USB sets 0.95 on SVHN."""

    def weigh(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        running = partial(context.memory.running_mean, start=1 / context.counts.classes, momentum=self.momentum)
        confidence, classes = probabilities.max(1)
        overall, by_class = running("confidence", confidence.mean()), running("prediction", probabilities.mean(0))
        overall = context.memory["confidence"] = overall.clamp(max=self.max_threshold)
        running("histogram", _votes(probabilities).mean(0))
        return accept(confidence, overall * (by_class / by_class.max())[classes], context)

    def unlabeled_terms(self, logits: Tensor, guessed: PseudoLabels, context: Context) -> Terms:
        probabilities = logits.softmax(1)
        usual = _per_vote(context.memory["prediction"], context.memory["histogram"])
        accepted = _per_vote(guessed.weights @ probabilities, guessed.weights @ _votes(probabilities))
        fairness = (usual * accepted.where(accepted > 0, 1).log()).sum()  # a class with no vote is left out
        return super().unlabeled_terms(logits, guessed, context) | {"fairness": self.fairness * fairness}


def _votes(probabilities: Tensor) -> Tensor:
    return torch.zeros_like(probabilities).scatter_(1, probabilities.argmax(1, keepdim=True), 1)


def _per_vote(prediction: Tensor, histogram: Tensor) -> Tensor:
    """Divides by each class's votes and normalizes. A class that got no vote gets 0."""
    shares = prediction / histogram.where(histogram > 1e-12, torch.inf)
    return shares / shares.sum().clamp(min=1e-12)
