"""Blends linear heads by how well each predicts labels that it was not fitted to."""

import math
from itertools import product

import torch
from torch import Tensor, nn

from lowland.common.features.heads import linear, spread_of

LABELS, POOL = "the labels alone", "the labels with the unlabeled images"
NAMES, NAMES_AND_POOL = "the names alone", "the names with the unlabeled images"
Source = tuple[str, int | None]
"""What a head learns from, and the one backbone that it reads, if not all."""
Blend = dict[Source, float]

SHARPNESS = 0.25, 0.5, 1, 2, 3, 4, 6, 8, 12  # factors of logits whose spread is 1
WRONG_LABELS = 0.02
# The evidence, in log-odds, that the labels must give for using the pool, the names, or one backbone alone.
# Chosen on CIFAR-10, the coffee leaves and ELPV.
DOUBT_OF_THE_POOL, DOUBT_OF_NAMES, DOUBT_OF_ONE_BACKBONE = 3.0, 2.0, 4.0


def standardized(head: nn.Linear, features: Tensor) -> nn.Linear:
    """Returns the head with logits that have a mean of 0 and a typical spread of 1, so that heads can be averaged."""
    spread = spread_of(head, features)
    return linear(*((each - each.mean(0)) / spread for each in (head.weight, head.bias)))


def of_one_block(head: nn.Linear, features: Tensor, block: slice) -> nn.Linear:
    """Returns the head with all features outside the `block` fixed at their mean."""
    weight = torch.zeros_like(head.weight)
    weight[:, block] = head.weight[:, block]
    return linear(weight, head.bias + (head.weight - weight) @ features.mean(0))


def evidence(logits: Tensor, labels: Tensor) -> float:
    """Returns the log-odds of the labels against guessing, at an unknown temperature. Classes count equally."""
    classes, sizes = logits.shape[1], labels.bincount()
    weights = len(labels) / sizes.count_nonzero() / sizes[labels]
    chances = torch.stack([(each * logits).softmax(1).gather(1, labels[:, None])[:, 0] for each in SHARPNESS])
    odds = (1 - WRONG_LABELS) * classes * chances + WRONG_LABELS
    return (odds.log() @ weights).logsumexp(0).item() - math.log(len(SHARPNESS))


def names_work(logits: Tensor, labels: Tensor) -> bool:
    """Whether the labels bear the names out, or are too few to speak against them."""
    if len(labels.unique()) < 2:
        return True
    return evidence(logits, labels) > min(DOUBT_OF_NAMES, len(labels) / 5)


def blend_of(held_out: dict[Source, Tensor], labels: Tensor) -> Blend:
    """Averages some simple blends by their posterior, given each head's `held_out` logits for the `labels`."""
    sources, backbones = {source for source, _ in held_out}, dict.fromkeys(backbone for _, backbone in held_out)
    of_pool = (0, 0.5, 1) if POOL in sources else (0,)
    of_names = [(name, share) for name in (NAMES, NAMES_AND_POOL) if name in sources for share in (1 / 3, 2 / 3, 1)]
    blends, scores = list[Blend](), []
    for backbone, pool, (name, names) in product(backbones, of_pool, [(NAMES, 0.0), *of_names]):
        if names == 1 and (pool or backbone is not None):  # the same blend again
            continue
        shares: Blend = {(LABELS, backbone): (1 - names) * (1 - pool), (POOL, backbone): (1 - names) * pool}
        blends.append({key: share for key, share in (shares | {(name, None): names}).items() if share})
        scores.append(-DOUBT_OF_ONE_BACKBONE * (backbone is not None))
        if len(labels):
            logits = torch.stack([share * held_out[key] for key, share in blends[-1].items()]).sum(0)
            scores[-1] += evidence(logits, labels) - DOUBT_OF_THE_POOL * (pool > 0)
    posterior = torch.tensor(scores, dtype=torch.float64).softmax(0).tolist()
    return {
        key: sum(chance * own.get(key, 0) for chance, own in zip(posterior, blends, strict=True)) for key in held_out
    }


def blended(heads: dict[Source, nn.Linear], blend: Blend) -> nn.Linear:
    weight = torch.stack([share * heads[key].weight for key, share in blend.items()]).sum(0)
    return linear(weight, torch.stack([share * heads[key].bias for key, share in blend.items()]).sum(0))


def within(outer: nn.Linear, inner: nn.Linear, classes: Tensor, features: Tensor) -> nn.Linear:
    """Returns the head `outer`, with `inner` deciding among some `classes`. `inner` has a logit for each of those."""
    if len(classes) == outer.out_features:
        return inner
    own, inner = linear(outer.weight[classes], outer.bias[classes]), standardized(inner, features)
    spread = spread_of(own, features)
    weight, bias = outer.weight.clone(), outer.bias.clone()
    weight[classes], bias[classes] = spread * inner.weight + own.weight.mean(0), spread * inner.bias + own.bias.mean()
    # The best of these classes keeps its usual lead over the rest.
    bias[classes] += (own(features).amax(1) - (features @ weight[classes].T + bias[classes]).amax(1)).mean()
    return linear(weight, bias)
