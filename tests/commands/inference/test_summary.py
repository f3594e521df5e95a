import math

import numpy as np
import torch
from scipy.stats import binomtest

from lowland.commands.inference.summary import Summary
from lowland.heads.appearance import Appearance
from lowland.heads.calibration import HeldOut

CLASSES = ["cat", "dog", "other"]


def images(count, shift=0.0, seed=0):
    """Returns logits and features of cats and dogs. `shift` moves them as a new camera would."""
    features = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed)) / 10
    features[torch.arange(count), torch.arange(count) % 2] += 2
    features[:, 2] += shift
    return 4 * features[:, :2] @ torch.eye(2, 3), features


def summary_of(batch, right, predicted, shifts=(0.0,), new_domains=None):
    rows = np.arange(len(right))
    held_out = HeldOut(
        1, "", new_domains, rows, np.where(right, predicted, 1 - predicted), predicted, 0 * rows + 0.99, other=2
    )
    logits, features = map(
        torch.cat, zip(*(images(100, shift, seed) for seed, shift in enumerate(shifts, 1)), strict=True)
    )
    summary = Summary(CLASSES, held_out, Appearance.of(features, logits.argmax(1), 3, torch.arange(len(logits)) // 100))
    summary.add(*batch)
    return summary


def test_easy_junk_raises_neither_the_estimate_nor_the_promise():
    predicted = np.array([0, 1] * 65 + [2] * 870)
    summary = summary_of(images(10_000), np.arange(1000) >= 39, predicted)
    np.testing.assert_allclose(summary.estimate(), binomtest(70, 100).proportion_ci(), atol=0.012)
    assert summary.held_out.right.mean() > 0.95
    assert summary.held_out.thresholds(0.9, 3).tolist() == [math.inf, math.inf, 0.99]


def test_one_of_the_runs_own_sites_looks_alike():
    right, predicted = np.ones(50, bool), np.zeros(50, int)
    assert [summary_of(images(200, shift), right, predicted, (-0.5, 0.5)).differs() for shift in (-0.5, 0.5, 1.5)] == [
        False,
        False,
        True,
    ]


def test_a_promise_for_new_domains_reaches_only_about_as_far_as_the_runs_own_lie_apart():
    right, predicted = np.ones(50, bool), np.zeros(50, int)
    summaries = [summary_of(images(200, shift), right, predicted, (-0.3, 0.3), np.arange(50) % 2) for shift in (0.7, 3)]
    assert [(each.differs(), each.breaks_promises()) for each in summaries] == [(True, False), (True, True)]


def test_a_promise_for_new_domains_ends_where_the_model_is_less_sure_than_in_each_of_them():
    right, predicted, (logits, features) = np.ones(50, bool), np.zeros(50, int), images(200, 0.7)
    summaries = [summary_of((logits / k, features), right, predicted, (-0.3, 0.3), np.arange(50) % 2) for k in (1, 2)]
    assert [each.breaks_promises() for each in summaries] == [False, True]
