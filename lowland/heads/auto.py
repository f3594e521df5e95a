"""The head of `fit_head=auto`: a blend of what the labels, the pool and the names say, and a class for the rest.

Each counts by how well it predicts labels that it was not fitted to.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowland.data.images import UNKNOWN, Rows
from lowland.heads import other
from lowland.heads.linear import discriminant, linear, logistic_head, pool_head, regressed, spread_of
from lowland.heads.parameters import DEFAULTS, HeadParameters
from lowland.heads.validation import Folds

LABELS, POOL = "the labels alone", "the labels with the unlabeled images"
NAMES, NAMES_AND_POOL = "the names alone", "the names with the unlabeled images"
Source = tuple[str, int | None]
"""What a head learns from, and the one backbone that it reads, if not all."""
Blend = dict[Source, float]


def standardized(head: nn.Linear, features: Tensor) -> nn.Linear:
    """Returns the head with logits that have a mean of 0 and a typical spread of 1, so that heads can be averaged."""
    spread = spread_of(head, features)
    return linear(*((each - each.mean(0)) / spread for each in (head.weight, head.bias)))


def of_one_block(head: nn.Linear, features: Tensor, block: slice) -> nn.Linear:
    """Returns the head with all features outside the `block` fixed at their mean."""
    weight = torch.zeros_like(head.weight)
    weight[:, block] = head.weight[:, block]
    return linear(weight, head.bias + (head.weight - weight) @ features.mean(0))


def evidence(logits: Tensor, labels: Tensor, params: HeadParameters = DEFAULTS) -> float:
    """Returns the log-odds of the labels against guessing, at an unknown temperature. Classes count equally."""
    classes, sizes = logits.shape[1], labels.bincount()
    weights = len(labels) / sizes.count_nonzero() / sizes[labels]
    factors = params.inverse_temperatures  # of logits whose spread is 1
    chances = torch.stack([(each * logits).softmax(1).gather(1, labels[:, None])[:, 0] for each in factors])
    odds = (1 - params.label_noise) * classes * chances + params.label_noise
    return (odds.log() @ weights).logsumexp(0).item() - math.log(len(factors))


def names_work(logits: Tensor, labels: Tensor, params: HeadParameters) -> bool:
    """Whether the labels bear the names out, or are too few to speak against them."""
    if len(labels.unique()) < 2:
        return True
    return evidence(logits, labels, params) > min(params.names_prior, len(labels) / 5)


def blend_of(held_out: dict[Source, Tensor], labels: Tensor, params: HeadParameters) -> Blend:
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
        scores.append(-params.backbone_prior * (backbone is not None))
        if len(labels):
            logits = torch.stack([share * held_out[key] for key, share in blends[-1].items()]).sum(0)
            scores[-1] += evidence(logits, labels, params) - params.pool_prior * (pool > 0)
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


class Names(NamedTuple):
    classes: nn.Linear
    """The zero-shot head of the classes' names."""
    general: nn.Linear | None
    """The zero-shot head of `GENERAL_WORDS`."""


class Chosen(NamedTuple):
    head: nn.Linear
    """If any row is `other`, the head has a last logit for that class."""
    blend: Blend
    is_other: Tensor
    names_fail: bool
    """Whether the labels speak against the names."""


class Heads(NamedTuple):
    """The standardized heads that are fitted to some of the rows, one for each source."""

    by_source: dict[Source, nn.Linear]
    spread: float
    """The spread of the logits before standardizing, for the head of the labels alone, or else of the names alone."""
    rows: Tensor
    is_other: Tensor


@dataclass
class AutoHead:
    """Fits heads to a pool of N images, less any folds. Each set of folds is fitted once."""

    features: Tensor
    points: Tensor
    """The smoothed features."""
    labels: Tensor
    """A class, `classes` for `other`, or UNKNOWN."""
    may_be_other: Tensor
    """A mask of the unlabeled rows that are searched for junk."""
    folds: Folds
    classes: int
    blocks: list[slice]
    """Each backbone's features."""
    names: Names | None
    new_domain: Rows
    """The rows of a domain to adapt to, where the folds are domains too."""
    params: HeadParameters
    _fitted: dict[frozenset[int], Heads] = field(default_factory=dict)

    @torch.no_grad()
    def fit(self, without: frozenset[int] = frozenset()) -> Chosen:
        """Chooses and fits the head with no label of the folds `without`. Their images serve only to adapt."""
        heads, folds = self._heads(without), torch.from_numpy(self.folds.numbers).to(self.labels.device)
        scored = torch.from_numpy(self.folds.scored).to(self.labels.device) & (self.labels < self.classes)
        held_out = {key: [self.features.new_empty(0, self.classes)] for key in heads.by_source}
        labels = [self.labels[:0]]
        for fold in sorted(set(folds[scored].tolist()) - without):
            rest = self.labels[self._rows(without | {fold})]
            if len(rest[(rest != UNKNOWN) & (rest < self.classes)].unique()) < 2:  # as with two domains
                continue
            rows, own = scored & (folds == fold), self._heads(without | {fold}).by_source
            if own.keys() >= held_out.keys():
                labels.append(self.labels[rows])
                for key, logits in held_out.items():
                    logits.append(own[key](self.features[rows]))

        by_source, names_fail = heads.by_source, False
        if self.names:
            known = heads.rows[(self.labels[heads.rows] != UNKNOWN) & ~heads.is_other]
            logits_by_names = by_source[NAMES, None](self.features[known])
            names_fail = not names_work(logits_by_names, self.labels[known], self.params)
        if names_fail:
            held_out = {key: each for key, each in held_out.items() if key[0] in (LABELS, POOL)}
        if (LABELS, None) in by_source:
            joined = {key: torch.cat(each) for key, each in held_out.items()}
            blend = blend_of(joined, torch.cat(labels), self.params)
        else:
            blend = {(NAMES_AND_POOL if (NAMES_AND_POOL, None) in by_source else NAMES, None): 1.0}
        head = blended(by_source, blend)
        if heads.is_other.any():
            head = other.with_other(head, self.features[heads.rows], heads.is_other, self.params)
        return Chosen(linear(heads.spread * head.weight, heads.spread * head.bias), blend, heads.is_other, names_fail)

    def _heads(self, without: frozenset[int]) -> Heads:
        if without not in self._fitted:
            rows = self._rows(without)
            is_other = self._others(rows)
            own = rows[~is_other]
            heads, features = self._fit_heads(own, self._adapted_to(without, own)), self.features[own]
            spread = spread_of(heads.get((LABELS, None)) or heads[NAMES, None], features)
            heads = {key: standardized(head, features) for key, head in heads.items()}
            self._fitted[without] = Heads(heads, spread, rows, is_other)
        return self._fitted[without]

    def _rows(self, without: frozenset[int]) -> Tensor:
        kept = ~np.isin(self.folds.origins, self.folds.origins[np.isin(self.folds.numbers, list(without))])
        if without:  # there are many such fits, and a sample of the unlabeled images ranks the heads as well
            unlabeled = np.flatnonzero(kept & (self.labels == UNKNOWN).cpu().numpy())
            most = max(self.params.fold_sample, self.params.fold_sample_per_class * self.classes)
            kept[np.random.RandomState(0).permutation(unlabeled)[most:]] = False
        return torch.from_numpy(np.flatnonzero(kept)).to(self.labels.device)

    def _adapted_to(self, without: frozenset[int], rows: Tensor) -> Tensor:
        """Returns the rows on which the names are corrected, with no use of their labels.

        A fold that is left out stands in for the new domain, at its size, so the fold shows what adapting is worth.
        """
        if not len(self.new_domain):
            return rows
        chosen = self.new_domain
        if without:
            left_out = np.flatnonzero(np.isin(self.folds.numbers, list(without)))
            chosen = np.random.RandomState(0).permutation(left_out)[: len(self.new_domain)]
        return torch.from_numpy(chosen).to(rows.device)

    def _others(self, rows: Tensor) -> Tensor:
        """Returns a mask of the `rows` that are labeled `other`, or seem to be of no class."""
        labels, points, searched = self.labels[rows], self.points[rows], self.may_be_other[rows]
        features, is_other, known = self.features[rows], labels == self.classes, labels != UNKNOWN
        of_a_class, lead = known & ~is_other, features.new_full((len(rows),), -torch.inf)
        examples = labels.clone()
        if self.names:
            logits = self._zero_shot[0][rows]
            if self.names.general:
                lead = logits[:, : self.classes].amax(1) - logits[:, self.classes :].amax(1)
            # For a class with no label, the images that its name fits best stand in.
            fits = logits.log_softmax(1)[:, : self.classes].masked_fill(known[:, None], -torch.inf)
            surest = fits.topk(min(self.params.anchors_per_name, int((~known).sum())), 0).indices
            for label in set(range(self.classes)) - set(labels[of_a_class].tolist()):
                examples[surest[:, label]] = label
        anchors = ((examples != UNKNOWN) & ~is_other).nonzero()[:, 0]
        if is_other.any() and len(anchors) and not known.all():
            told = examples != UNKNOWN
            probe = logistic_head(points[told], examples[told], self.classes + 1, self.params)
            is_other = is_other.where(known, probe(points).argmax(1) == self.classes)
        if not searched.any():
            return is_other
        anchors = anchors[:: max(1, len(anchors) // self.params.max_anchors)]
        ties = other.Ties.of([features[:, block] for block in self.blocks], points, anchors, lead)
        strange = ties.strange(self.params)
        if other.is_junk(strange[searched], strange[of_a_class], self.params):
            is_other = is_other | (ties.loose(self.params) & searched)
        if (is_other & searched).any() and of_a_class.sum() >= self.params.min_labels_for_outliers:
            guesses = examples[anchors][(points @ points[anchors].T).argmax(1)]
            is_other = is_other | (other.outliers(features, guesses, is_other, of_a_class, self.params) & searched)
        return is_other

    def _fit_heads(self, rows: Tensor, adapted_to: Tensor) -> dict[Source, nn.Linear]:
        features, points, labels = self.features[rows], self.points[rows], self.labels[rows]
        known, heads = labels != UNKNOWN, dict[Source, nn.Linear]()
        has_pool = bool((self.labels == UNKNOWN).any())
        if self.names:
            heads[NAMES, None] = by_names = self.names.classes
            if has_pool:
                heads[NAMES_AND_POOL, None] = by_names = self._from_names_and_pool(by_names, adapted_to)

        present, numbers = labels[known].unique(return_inverse=True)
        if not self.names:  # a fold may lack a class, which its heads then never name
            present, numbers = torch.arange(self.classes), labels[known]
        if len(present) > 1:
            fitted = {LABELS: logistic_head(features[known], numbers, len(present), self.params)}
            if has_pool:
                renumbered = labels.masked_scatter(known, numbers)
                fitted[POOL] = pool_head(features, points, renumbered, len(present), self.params)
            for source, head in fitted.items():
                views: dict[int | None, nn.Linear] = {None: head}
                if len(self.blocks) > 1:
                    views |= {place: of_one_block(head, features, own) for place, own in enumerate(self.blocks)}
                for backbone, view in views.items():  # a class with no label goes by its name
                    heads[source, backbone] = within(by_names, view, present, features) if self.names else view
        return heads

    def _from_names_and_pool(self, names: nn.Linear, rows: Tensor) -> nn.Linear:
        """Fits a discriminant to the zero-shot guesses, after each image's neighbors have corrected its guess.

        A class that keeps too few images goes by its name alone.
        """
        features, chances = self.features[rows], self._zero_shot[1][rows].clamp(min=0)
        logits = names(features)
        certainty, guesses = (chances / chances.sum(1, keepdim=True)).max(1)
        before, after = (each.bincount(minlength=self.classes) for each in (logits.argmax(1), guesses))
        present = (after >= (self.params.min_kept * before).clamp(min=3)).nonzero()[:, 0]
        if len(present) < 2:
            return names
        head = discriminant(features, guesses, certainty.square(), self.classes, self.params.shrinkage)
        return within(names, linear(head.weight[present], head.bias[present]), present, features)

    @cached_property
    def _zero_shot(self) -> tuple[Tensor, Tensor]:
        """The logits of the names and the general words, and the probabilities of the names.

        Both are regressed on the smoothed features. That takes no label, so all folds share the result.
        """
        assert self.names is not None
        logits = torch.cat([each(self.features) for each in self.names if each], 1)
        values = torch.cat([logits - logits.mean(1, keepdim=True), logits[:, : self.classes].softmax(1)], 1)
        shrinkage = self.params.names_shrinkage * self.points.shape[1] / self.classes  # of a cluster's variance
        smoothed = regressed(self.points, values, values.new_ones(len(values)), shrinkage)(self.points)
        return smoothed[:, : logits.shape[1]], smoothed[:, logits.shape[1] :]
