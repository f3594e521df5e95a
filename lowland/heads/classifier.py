"""`FewLabelClassifier`: a linear head on arrays of features, in scikit-learn's form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data
from torch import Tensor, nn
from torch.nn.functional import pad

from lowland.data.images import UNKNOWN, Mask, Rows
from lowland.heads.auto import AutoHead, Blend
from lowland.heads.graph import Pool, equal_spreads
from lowland.heads.linear import linear, logistic_head, propagated_head, validated_head
from lowland.heads.parameters import HeadParameters
from lowland.heads.validation import CrossValidated, assign_folds, cross_validate, with_near_copies_joined
from lowland.utils.messages import InputError, some

KINDS = "auto", "probe", "propagate", "text"
NEVER = -20.0  # the logit of a class that is never predicted, where the other logits have a mean of 0


class UselessNames(InputError):
    """Some class has only its name to go by, and the labels show that the names do not work."""


@dataclass(eq=False, repr=False, kw_only=True)
class FewLabelClassifier(ClassifierMixin, BaseEstimator, HeadParameters):
    """Classifies embeddings from few labels, with unlabeled rows and the classes' names as far as they help.

    Args:
        kind: `probe` is a logistic regression, `propagate` also uses the unlabeled rows, and `text` uses the texts
            alone. `auto` blends those as held-out labels bear them out.
        other: The label for rows of no class, which `y` may also have. With None, none are searched for.
        find_other: Whether `auto` searches the unlabeled rows for such rows.
        adapt: Whether the unlabeled rows are of a new domain, which is then not searched.
        widths: The number of features in each block, where those of several models or layers stand side by side.
        join_near_copies: Whether labeled rows that are nearly alike count as one group.
        random_state: Seeds the folds.

    The further arguments are those of `HeadParameters`.
    """

    kind: Literal["auto", "probe", "propagate", "text"] = "auto"
    other: Any = None
    find_other: bool = True
    adapt: bool = False
    widths: Sequence[int] | None = None
    join_near_copies: bool = True
    random_state: int = 0

    def fit(
        self,
        X: ArrayLike | Tensor,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        domains: ArrayLike | None = None,
        *,
        classes: Sequence[Any] | None = None,
        texts: ArrayLike | Tensor | None = None,
        seen: Mask | None = None,
        validation: tuple[ArrayLike | Tensor, ArrayLike] | None = None,
        pool: Pool | None = None,
    ) -> Self:
        """Fits the head to features [N, D], on their device. A label of -1 is none, unless `classes` lists it.

        Args:
            groups: For each row, such as its patient. A group stays on one side of each fold.
            domains: For each row, or -1. Where the labels are of several domains, the folds are whole domains.
            classes: All the labels, if some have no row or `texts` are given.
            texts: A row for each of `classes`, whose inner product with the first block is a logit.
            seen: A mask of the rows that the embedding model was trained on, which no fold may hold out.
            validation: Features and labels that choose the probe's penalty, where the labels are many.
            pool: The `pool_` of an earlier fit to the same X, which saves the search for neighbors.
        """
        device = X.device if isinstance(X, Tensor) else torch.device("cpu")
        array, y = validate_data(self, _on_host(X), _with_blanks_unknown(y, classes), dtype=np.float32)
        check_consistent_length(array, groups, domains, seen)
        self._features = X.detach().float() if isinstance(X, Tensor) else torch.tensor(array)
        self._read_labels(np.asarray(y), classes, has_texts=texts is not None)
        self._texts = None if texts is None else self._text_head(_tensor(texts, device))
        if self._texts and self._texts.out_features != len(self._classes):
            raise InputError(f"`texts` needs a row for each of the {len(self._classes)} classes.")
        if self._texts:
            self._texts = linear(self._texts.weight[self._given_order])
        self._validation = validation and (_tensor(validation[0], device), self._numbers(np.asarray(validation[1])))

        origins = np.arange(len(array)) if groups is None else np.unique(np.asarray(groups), return_inverse=True)[1]
        if self.join_near_copies:
            origins = with_near_copies_joined(origins, self._features, self._labels)
        self._domains = np.full(len(array), UNKNOWN) if domains is None else _domain_numbers(np.asarray(domains))
        self._seen = np.zeros(len(array), bool) if seen is None else np.asarray(seen)
        by_name = self._texts is not None
        self.folds_ = assign_folds(self._labels, origins, self._domains, self._seen, by_name, self.random_state, self)

        ends = np.cumsum([0, *([array.shape[1]] if self.widths is None else self.widths)]).tolist()
        if ends[-1] != array.shape[1]:
            raise InputError(f"The widths add up to {ends[-1]}, but X has {array.shape[1]} features.")
        self._blocks = list(map(slice, ends, ends[1:]))
        self._scales, self._pool = equal_spreads(self._features, self._blocks), pool
        has_choice = UNKNOWN in self._labels or by_name or len(self._blocks) > 1
        self._auto = self._auto_head() if self.kind == "auto" and has_choice else None
        self.blend_, self.is_other_ = Blend(), np.zeros(len(array), bool)
        self.head_ = self._in_class_order(self._choose(self._auto) if self._auto else self._fit_to(~self.is_other_))
        self.coef_, self.intercept_ = (each.detach().numpy() for each in (self.head_.weight, self.head_.bias))
        return self

    def predict_proba(self, X: ArrayLike | Tensor) -> NDArray[np.float64]:
        """Returns the probability of each of `classes_`."""
        check_is_fitted(self)
        features = validate_data(self, _on_host(X), reset=False, dtype=np.float64)
        return torch.from_numpy(features @ self.coef_.T + self.intercept_).softmax(1).numpy()

    def predict(self, X: ArrayLike | Tensor) -> NDArray[Any]:
        """Returns each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def score(self, X: ArrayLike | Tensor, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Returns the accuracy on the rows that have a label."""
        labels = np.asarray(_with_blanks_unknown(y, self.classes_.tolist())).ravel()
        known = ~_is_unknown(labels, self.classes_.tolist())
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return float(np.average(self.predict(X)[known] == labels[known], weights=weights))

    def cross_validate(
        self, at_random: Mask | None = None, train: Callable[[nn.Linear, Mask], nn.Linear] | None = None
    ) -> CrossValidated | None:
        """Scores the whole fit, its choices included, without each fold in turn. None if no row can be scored.

        Args:
            at_random: A mask of the rows that no model picked. If enough have a label, they alone are counted.
            train: Trains a fold's head further, on the rows of a mask.
        """
        check_is_fitted(self)
        folds, known, features = self.folds_, self._labels != UNKNOWN, self._features
        if self.kind == "text" and not train:  # which can be scored on a class that no other fold has
            folds = folds._replace(numbers=folds.numbers.clip(min=0), scored=known & ~self._seen)

        def head_of(kept: Mask) -> nn.Linear:
            head = self._in_class_order(self._fit_to(kept))
            return train(head, kept) if train else head

        def probe_of(kept: Mask) -> nn.Linear:
            return self._in_class_order(self._probe(kept, validated=False))

        truth = np.searchsorted(self.classes_, self._classes)[self._labels]
        sample = known & ~self._seen & (False if at_random is None else at_random)
        return cross_validate(head_of, probe_of, features, truth, folds, sample)

    @property
    def pool_(self) -> Pool:
        """The features' principal components and neighbor graph. Those take no label, so all folds share them."""
        if self._pool is None:
            named = sum(label != self.other for label in self._classes)
            self._pool = Pool.of(self._features * self._scales, named, self)
        return self._pool

    def _read_labels(self, y: NDArray[Any], classes: Sequence[Any] | None, has_texts: bool) -> None:
        """Numbers the classes, with `other` last. Beside one class alone, `other` is a class like any."""
        if self.kind not in KINDS:
            raise InputError(f"kind must be one of {some(KINDS)}, but is {self.kind!r}.")
        if (self.kind == "text" and not has_texts) or (has_texts and classes is None):
            raise InputError("A head from the names needs both `classes` and their `texts`.")
        given = y[~_is_unknown(y, classes)]
        check_classification_targets(np.array(2 * given.tolist()))  # twice, or it warns that few labels repeat
        listed = np.unique(given).tolist() if classes is None else list(classes)
        if (count := len(listed if has_texts else np.unique(given))) < 2:
            raise InputError(f"A classifier needs labels or texts for 2 classes, and not for {count} class.")
        if self.other is not None and isinstance(self.other, str) != isinstance(listed[0], str):
            raise InputError(f"other={self.other!r} must be of the same type as the labels, such as {listed[0]!r}.")
        if unknown := set(given.tolist()) - set(listed):
            raise InputError(f"y has labels that `classes` lacks: {some(unknown)}.")
        self._has_other = self.other in listed and len(listed) > 2
        self._given_order = np.argsort([self._has_other and each == self.other for each in listed], kind="stable")
        self._classes = [listed[place] for place in self._given_order]
        self._labels = self._numbers(y)

    def _numbers(self, y: NDArray[Any]) -> Rows:
        numbers = {label: number for number, label in enumerate(self._classes)}
        return np.array([numbers.get(label, UNKNOWN) for label in y.tolist()], np.int64)

    def _text_head(self, texts: Tensor) -> nn.Linear:
        if texts.shape[1] > self.n_features_in_:
            raise InputError(f"`texts` has {texts.shape[1]} features, and X only {self.n_features_in_}.")
        return linear(pad(texts, (0, self.n_features_in_ - texts.shape[1])))

    def _auto_head(self) -> AutoHead:
        features, named, known = self._features * self._scales, len(self._classes) - self._has_other, self._labels >= 0
        names = linear(self._texts.weight[:named]) if self._texts else None
        # A domain that has no labels is not searched, since its rows look strange for that reason alone.
        is_familiar = np.isin(self._domains, [*self._domains[known], UNKNOWN]) | ~known.any()
        can_name_other = self._has_other or self.other not in (None, *self._classes)
        searched = ~known & is_familiar & (self.find_other and can_name_other and not self.adapt)
        labels, may_be_other = (torch.from_numpy(each).to(features.device) for each in (self._labels, searched))
        pool = None if known.all() else self.pool_
        new_domain = np.flatnonzero((self.folds_.numbers == UNKNOWN) & (self.adapt and self.folds_.by_domain))
        return AutoHead(features, pool, labels, may_be_other, self.folds_, named, self._blocks, names, new_domain, self)

    def _choose(self, auto: AutoHead) -> nn.Linear:
        """Fits the blend to all rows, and notes what it chose."""
        head, self.blend_, is_other, names_fail = auto.fit()
        lacking = [self._classes[label] for label in np.setdiff1d(range(auto.classes), self._labels)]
        if names_fail and lacking:
            raise UselessNames(
                f"The labels show that the classes' names tell the model little, and no image is labeled as "
                f"{some(lacking)}. Label some of each class, or give better words in data.classes."
            )
        self.is_other_ = is_other.cpu().numpy()
        if head.out_features > len(self._classes):
            self._classes.append(self.other)
        return linear(head.weight * self._scales, head.bias)

    def _fit_to(self, kept: Mask) -> nn.Linear:
        """Fits a head to the rows that are `kept`."""
        labels = self._labels[kept]
        if self._auto:
            numbers = self.folds_.numbers
            head = self._auto.fit(frozenset(numbers.tolist()) - {UNKNOWN, *numbers[kept].tolist()}).head
            return linear(head.weight * self._scales, head.bias)
        if self._texts and self.kind == "text":
            return self._texts
        if self.kind == "propagate" and UNKNOWN in labels:
            rows, own = (torch.from_numpy(each).to(self._scales.device) for each in (np.flatnonzero(kept), labels))
            features = self._features[rows] * self._scales
            head = propagated_head(features, self.pool_.of_rows(rows), own, len(self._classes), self)
            return linear(head.weight * self._scales, head.bias)
        return self._probe(kept, validated=True)

    def _probe(self, kept: Mask, validated: bool) -> nn.Linear:
        rows, classes = np.flatnonzero(kept & (self._labels != UNKNOWN)), len(self._classes)
        features, labels = self._features[rows], torch.from_numpy(self._labels[rows]).to(self._features.device)
        if not len(rows):
            return linear(torch.zeros(classes, features.shape[1]))
        if validated and self._validation and len(rows) >= self.many_labels:
            return validated_head(features, labels, classes, *self._validation, self)
        return logistic_head(features, labels, classes, self)

    def _in_class_order(self, head: nn.Linear) -> nn.Linear:
        """Returns the head on the CPU, with a logit for each of `classes_`, whether or not it has found `other`."""
        order, weight, bias = np.argsort(self._classes), head.weight.detach().cpu(), head.bias.detach().cpu()
        self.classes_ = np.array(self._classes)[order]
        return linear(pad(weight, (0, 0, 0, 1))[order], pad(bias, (0, 1), value=NEVER)[order])


def _on_host(values: ArrayLike | Tensor) -> ArrayLike:
    return values.detach().cpu().float().numpy() if isinstance(values, Tensor) else values


def _tensor(values: ArrayLike | Tensor, device: torch.device) -> Tensor:
    return torch.tensor(check_array(_on_host(values), dtype=np.float32), device=device)


def _no_label_marks(classes: Sequence[Any] | None) -> list[int | str]:
    """Returns the forms of -1 that are no class. One is a text, as NumPy makes it in an array of names."""
    marks: list[int | str] = [UNKNOWN, str(UNKNOWN)]
    return [mark for mark in marks if classes is None or mark not in list(classes)]


def _with_blanks_unknown(y: Any, classes: Sequence[Any] | None) -> Any:
    """Returns names as objects, so that -1 stays a number, and with -1 for each None, NaN or empty text."""
    if isinstance(y, Tensor) or np.asarray(y).dtype.kind not in "OU" or np.asarray(y).ndim != 1:
        return y
    from pandas import isna  # it takes a second to import

    labels = np.asarray(y, object)
    is_blank = isna(labels)
    is_blank[~is_blank] = labels[~is_blank] == ""
    return np.where(is_blank, np.array(_no_label_marks(classes)[0], object), labels)


def _is_unknown(values: NDArray[Any], classes: Sequence[Any] | None = None) -> Mask:
    is_unknown = np.zeros(len(values), bool)
    for mark in _no_label_marks(classes):
        is_unknown |= values == mark
    return is_unknown


def _domain_numbers(domains: NDArray[Any]) -> Rows:
    numbers, known = np.full(len(domains), UNKNOWN), ~_is_unknown(domains)
    numbers[known] = np.unique(domains[known], return_inverse=True)[1]
    return numbers
