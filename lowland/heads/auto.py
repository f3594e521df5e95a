"""The head of `fit_head=auto`: a blend of what the labels, the pool and the names say, and a class for the rest.

Each counts by how well it predicts labels that it was not fitted to.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from lowland.data.images import UNKNOWN, Rows
from lowland.heads import other
from lowland.heads.graph import Pool
from lowland.heads.linear import linear, pool_head, regressed, spread_of, summed
from lowland.heads.parameters import HeadParameters
from lowland.heads.validation import Folds

LABELS, POOL = "the labels alone", "the labels with the unlabeled images"
NAMES, NAMES_AND_POOL = "the names alone", "the names with the unlabeled images"
Source = tuple[str, int | None]
"""What a head learns from, and the one block of features that it reads, if not all."""
Blend = dict[Source, float]

INVERSE_TEMPERATURES = 0.25, 0.5, 1, 2, 3, 4, 6, 8, 12  # of logits whose spread is 1
LABEL_NOISE = 0.02
RIDGE_SCALE = 8.0  # turns a regression on one-hot labels into logits
SUREST, FEWEST_OF_A_CLASS = 4, 3  # the rows that show how well a name can fit, and that it takes to be in the pool
MOST_JUNK = 0.75  # a pool with more strange rows is another domain
FEWEST_JUNK = 8  # that the names alone must find, since any small pool has a few odd images
SAME_KIND = 0.5  # the least cosine of two images of one kind, whatever their cameras
FOLD_SAMPLE, FOLD_SAMPLE_PER_CLASS = 2000, 50


def standardized(head: nn.Linear, features: Tensor) -> nn.Linear:
    """Returns the head with logits that have a mean of 0 and a typical spread of 1, so that heads can be averaged."""
    spread = spread_of(head, features)
    return linear(*((each - each.mean(0)) / spread for each in (head.weight, head.bias)))


def evidence(logits: Tensor, labels: Tensor) -> float:
    """Returns the log-odds of the labels against guessing, at an unknown temperature. Classes count equally."""
    classes, sizes = logits.shape[1], labels.bincount()
    weights = len(labels) / sizes.count_nonzero() / sizes[labels]
    factors = logits.new_tensor(INVERSE_TEMPERATURES)[:, None, None]
    chances = (factors * logits).softmax(2)[:, torch.arange(len(labels), device=labels.device), labels]
    odds = (1 - LABEL_NOISE) * classes * chances + LABEL_NOISE
    return (odds.log() @ weights).logsumexp(0).item() - math.log(len(factors))


def names_work(logits: Tensor, labels: Tensor, params: HeadParameters) -> bool:
    """Whether the labels bear the names out, or are too few to speak against them."""
    if len(labels.unique()) < 2:
        return True
    return evidence(logits, labels) > min(params.names_prior, len(labels) / 5)


def blend_of(held_out: dict[Source, Tensor], labels: Tensor, params: HeadParameters) -> Blend:
    """Averages some simple blends by their posterior, given each head's `held_out` logits for the `labels`."""
    sources = {source for source, _ in held_out}
    blocks = [block for source, block in held_out if source == LABELS]
    by_names = NAMES_AND_POOL if NAMES_AND_POOL in sources else NAMES
    of_pool, of_names = (0, 0.5, 1) if POOL in sources else (0,), (0, 1 / 3, 2 / 3, 1) if NAMES in sources else (0,)
    blends, scores = list[Blend](), []
    for block, pool, names in product(blocks, of_pool, of_names):
        if (names == 1 and pool) or (1 in (names, pool) and block is not None):  # the same blend again
            continue
        shares: Blend = {(LABELS, block): (1 - names) * (1 - pool), (POOL, None): (1 - names) * pool}
        blends.append({key: share for key, share in (shares | {(by_names, None): names}).items() if share})
        scores.append(-params.block_prior * (block is not None))
        if len(labels):
            logits = torch.stack([share * held_out[key] for key, share in blends[-1].items()]).sum(0)
            scores[-1] += evidence(logits, labels)
    posterior = torch.tensor(scores, dtype=torch.float64).softmax(0).tolist()
    return {
        key: sum(chance * own.get(key, 0) for chance, own in zip(posterior, blends, strict=True)) for key in held_out
    }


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


class ZeroShot(NamedTuple):
    """What the names say of each row of a pool, averaged over its neighbors."""

    logits: Tensor
    probabilities: Tensor
    """Without a share of each name's bias."""
    fall: Tensor
    """How far a row's best logit lies under that of the rows that the names fit best."""

    @classmethod
    def of(cls, logits: Tensor, pool: Pool, bias: float) -> Self:
        averaged, best = pool.averaged(logits, steps=1), pool.averaged(logits.amax(1, keepdim=True), steps=1)[:, 0]
        fall = best[averaged.topk(min(SUREST, len(best)), 0).indices].median() - best
        return cls(averaged, pool.averaged((logits - bias * logits.mean(0)).softmax(1), steps=5), fall)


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
    """The spread that the logits of a blend should have."""
    rows: Tensor
    is_other: Tensor
    names_fail: bool


@dataclass
class AutoHead:
    """Fits heads to N rows, less any folds. Each set of folds is fitted once."""

    features: Tensor
    pool: Pool | None
    """None if every row has a label."""
    labels: Tensor
    """A class, `classes` for `other`, or UNKNOWN."""
    may_be_other: Tensor
    """A mask of the unlabeled rows that are searched for junk."""
    folds: Folds
    classes: int
    blocks: list[slice]
    names: nn.Linear | None
    """The zero-shot head."""
    new_domain: Rows
    """The rows of a domain to adapt to, where the folds are domains too."""
    params: HeadParameters
    _fitted: dict[frozenset[int], Heads] = field(default_factory=dict)

    @torch.no_grad()
    def fit(self, without: frozenset[int] = frozenset()) -> Chosen:
        """Chooses and fits the head with no label of the folds `without`. Their images serve only to adapt."""
        heads = self._heads(without)
        by_source = heads.by_source
        blend = {next(reversed(by_source)): 1.0}
        if (LABELS, None) in by_source:
            keys = [key for key in by_source if key[0] in (LABELS, POOL) or not heads.names_fail]
            blend = blend_of(*self._held_out(keys, without), self.params)
        head = summed([by_source[key] for key in blend], list(blend.values()))
        if heads.is_other.any():
            head = other.with_other(head, self.features[heads.rows], heads.is_other)
        return Chosen(summed([head], [heads.spread]), blend, heads.is_other, heads.names_fail)

    def _held_out(self, keys: list[Source], without: frozenset[int]) -> tuple[dict[Source, Tensor], Tensor]:
        """Returns each source's logits for labeled rows, by heads that lacked their fold, and those rows' labels."""
        folds = torch.from_numpy(self.folds.numbers).to(self.labels.device)
        scored = torch.from_numpy(self.folds.scored).to(self.labels.device) & (self.labels < self.classes)
        logits, labels = {key: [self.features.new_empty(0, self.classes)] for key in keys}, [self.labels[:0]]
        for fold in sorted(set(folds[scored].tolist()) - without):
            rest = self.labels[self._rows(without | {fold})]
            if len(rest[(rest != UNKNOWN) & (rest < self.classes)].unique()) < 2:  # as with two domains
                continue
            rows, heads = scored & (folds == fold), self._heads(without | {fold}).by_source
            if heads.keys() >= logits.keys():
                labels.append(self.labels[rows])
                for key, own in logits.items():
                    own.append(heads[key](self.features[rows]))
        return {key: torch.cat(own) for key, own in logits.items()}, torch.cat(labels)

    def _heads(self, without: frozenset[int]) -> Heads:
        if without not in self._fitted:
            rows = self._rows(without)
            labeled = rows[(self.labels[rows] != UNKNOWN) & (self.labels[rows] < self.classes)]
            names_fail = False
            if self.names:
                logits = standardized(self.names, self.features[rows])(self.features[labeled])
                names_fail = not names_work(logits, self.labels[labeled], self.params)
            is_other = self._others(rows, names_fail)
            own = rows[~is_other]
            heads = self._from_names(self._adapted_to(without, own))
            if len(self.labels[labeled].unique()) > 1:
                heads |= self._from_labels(own, next(reversed(heads.values()), None))
            features = self.features[own]
            spread = spread_of(heads.get((LABELS, None)) or heads[NAMES, None], features)
            heads = {key: standardized(head, features) for key, head in heads.items()}
            self._fitted[without] = Heads(heads, spread, rows, is_other, names_fail)
        return self._fitted[without]

    def _rows(self, without: frozenset[int]) -> Tensor:
        kept = ~np.isin(self.folds.origins, self.folds.origins[np.isin(self.folds.numbers, list(without))])
        if without:  # there are many such fits, and a sample of the unlabeled images ranks the heads as well
            unlabeled = np.flatnonzero(kept & (self.labels == UNKNOWN).cpu().numpy())
            most = max(FOLD_SAMPLE, FOLD_SAMPLE_PER_CLASS * self.classes)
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

    def _others(self, rows: Tensor, names_fail: bool) -> Tensor:
        """Returns a mask of the `rows` that are labeled `other`, or seem to be of no class."""
        labels, searched = self.labels[rows], self.may_be_other[rows]
        is_other, known = labels == self.classes, labels != UNKNOWN
        if not self.pool or known.all():
            return is_other
        examples, points = labels.clone(), self.pool.points[rows]
        lacking = set(range(self.classes)) - set(labels.tolist())
        if self.guesses:  # for a class with no label, the rows that its name fits best stand in
            fits = self.guesses.logits[rows].masked_fill(known[:, None], -torch.inf)
            surest = fits.topk(min(SUREST, int((~known).sum())), 0).indices
            for label in lacking:
                examples[surest[:, label]] = label
        told = examples != UNKNOWN
        if is_other.any() and (told & ~is_other).any():
            nearest = self._ridge(points[told], one_hot(examples[told], self.classes + 1))(points).argmax(1)
            is_other = is_other.where(known, nearest == self.classes)
        if not searched.any():
            return is_other

        features, labeled = self.features[rows, self.blocks[0]], (known & ~is_other).nonzero()[:, 0]
        has_examples = len(labeled) > 1 and not (lacking and self.guesses)
        strange = torch.zeros_like(searched)
        if self.guesses:
            least_fall = self.params.names_fall if has_examples else self.params.names_fall_alone
            strange |= searched & (self.guesses.fall[rows] > least_fall)
        if names_fail or not self.guesses:  # another camera seldom moves an image this far
            strange |= searched & (other.nearest_cosine(features, labeled) < SAME_KIND)
        if has_examples:
            strange &= other.closeness(features, points, labeled) < self.params.min_closeness
            if self.guesses and not names_fail:  # junk may look like a class, as a lobster does like a crab
                fall = self.guesses.fall[rows]
                strange |= searched & (fall > fall[labeled].max().clamp(min=self.params.names_fall_alone))
        elif strange.sum() < FEWEST_JUNK:
            return is_other
        return is_other | strange if self.params.min_junk <= strange.sum() / searched.sum() <= MOST_JUNK else is_other

    def _from_names(self, rows: Tensor) -> dict[Source, nn.Linear]:
        """Returns the zero-shot head, and its mean with a discriminant that is fitted to its guesses on the `rows`.

        Each row's neighbors first correct its guess. A class with too few guesses goes by its name alone.
        """
        if not self.names:
            return {}
        heads: dict[Source, nn.Linear] = {(NAMES, None): self.names}
        if self.pool and self.guesses:
            features, chances, head = self.features[rows], self.guesses.probabilities[rows], self.names
            present = (chances.argmax(1).bincount(minlength=self.classes) >= FEWEST_OF_A_CLASS).nonzero()[:, 0]
            if len(present) > 1:
                none = torch.full_like(rows, UNKNOWN)
                fitted = pool_head(self.pool.of_rows(rows), chances[:, present], none, self.params)
                head = within(self.names, fitted, present, features)
            heads[NAMES_AND_POOL, None] = summed([standardized(each, features) for each in (head, self.names)], [1, 1])
        return heads

    def _from_labels(self, rows: Tensor, by_names: nn.Linear | None) -> dict[Source, nn.Linear]:
        """Fits ridge regressions to the labels, and a discriminant to what those guess of the unlabeled rows."""
        features, labels = self.features[rows], self.labels[rows]
        known = labels != UNKNOWN
        present, numbers = labels[known].unique(return_inverse=True)
        if not by_names:  # a fold may lack a class, which its heads then never name
            present, numbers = torch.arange(self.classes, device=labels.device), labels[known]
        labeled, targets = features[known], one_hot(numbers, len(present))
        heads: dict[Source, nn.Linear] = {(LABELS, None): self._ridge(labeled, targets)}
        for place, block in enumerate(self.blocks if len(self.blocks) > 1 else []):
            head = self._ridge(labeled[:, block], targets)
            heads[LABELS, place] = linear(pad(head.weight, (block.start, labeled.shape[1] - block.stop)), head.bias)
        if self.pool:
            pool = self.pool.of_rows(rows)
            logits = (self._ridge(pool.points[known], targets)(pool.points) + heads[LABELS, None](features)) / 2
            heads[POOL, None] = pool_head(pool, logits.softmax(1), labels.masked_scatter(known, numbers), self.params)
        # A class with no label goes by its name.
        return {key: within(by_names, head, present, features) if by_names else head for key, head in heads.items()}

    def _ridge(self, features: Tensor, one_hots: Tensor) -> nn.Linear:
        """Fits a ridge regression, in which classes count equally."""
        targets = one_hots.to(features.dtype)
        penalty = self.params.ridge_penalty / len(targets) + self.params.penalty_floors[0]
        return regressed(features, RIDGE_SCALE * targets, 1 / (targets @ targets.sum(0)), penalty)

    @cached_property
    def guesses(self) -> ZeroShot | None:
        """They take no label, so all folds share them."""
        if not (self.names and self.pool):
            return None
        return ZeroShot.of(self.names(self.features), self.pool, self.params.names_bias)
