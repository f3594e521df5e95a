"""CIFAR-LT's splits, in both experiments."""

import numpy as np
import pytest

from lowland.data.split import long_tail
from lowland.run.stages.settle import warn_of_doubts
from tests.helpers import make_experiment, tiny

TAIL = "data.labels=20", "data.imbalance=10"


def sizes(experiment, rows):
    return np.bincount(experiment.table.labels[rows], minlength=10).tolist()


def test_the_published_counts():
    assert long_tail(1500, 100, 10).tolist() == [1500, 899, 539, 323, 193, 116, 69, 41, 25, 15]


@pytest.mark.parametrize("classes", [2, 7, 10, 100])
def test_rounding_never_takes_an_image_from_either_end(classes):
    for imbalance in range(2, 200):
        counts = long_tail(3 * imbalance, imbalance, classes).tolist()
        assert (counts[0], counts[-1]) == (3 * imbalance, 3)
        assert long_tail(3 * imbalance, 1 / imbalance, classes).tolist() == counts[::-1]


@pytest.mark.parametrize(
    ("imbalance", "expected"),
    [("null", [50, 38, 29, 23, 17, 13, 10, 8, 6, 5]), ("1", [50] * 10), ("0.1", [5, 6, 8, 10, 13, 17, 23, 29, 38, 50])],
)
def test_unlabeled_batches_follow_their_own_tail_and_hold_no_labeled_image(imbalance, expected):
    keys = "data.unlabeled_largest=50", f"data.unlabeled_imbalance={imbalance}"
    experiment, even = (
        make_experiment(*tiny("ssl", "fixmatch", *TAIL, *keys)),
        make_experiment(*tiny("ssl", "fixmatch")),
    )
    assert sizes(experiment, experiment.split.labeled) == [20, 15, 11, 9, 7, 5, 4, 3, 2, 2]
    (sampler,) = experiment.trainer.unlabeled_samplers()
    assert sizes(experiment, sampler.rows) == expected
    assert not np.isin(sampler.rows, experiment.split.labeled).any()
    assert np.array_equal(experiment.split.test, even.split.test)


def test_a_tail_that_leaves_next_to_no_unlabeled_image_is_warned_of(capsys):
    for labels in (20, 398):
        warn_of_doubts(make_experiment(*tiny("ssl", "fixmatch", "data.imbalance=10", f"data.labels={labels}")))
        assert ("leaves only 4 images" in capsys.readouterr().err) == (labels == 398)


def test_each_source_domain_gets_the_tail_and_a_count_left_open_is_the_largest_possible():
    experiment = make_experiment(*tiny("domaingen", "erm", "data.labels=10", "data.imbalance=5"))
    assert [sizes(experiment, rows) for rows in experiment.by_domain(experiment.split.labeled).values()] == [
        long_tail(10, 5, 10).tolist()
    ] * 5
    experiment, whole = (
        make_experiment(*tiny("ssl", "erm", "data.labels=null", *keys)) for keys in (["data.imbalance=10"], [])
    )
    assert sizes(experiment, experiment.split.pool) == long_tail(sizes(whole, whole.split.labeled)[0], 10, 10).tolist()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["data.labels=900", "data.imbalance=10"], "needs 900 images of class '0'"),
        (["data.labels=20", "data.imbalance=100"], "leaves class '6' no label"),
        ([*TAIL, "data.unlabeled_largest=900"], "data.unlabeled_largest=900 needs"),
        (["data.unlabeled_imbalance=1"], "need data.imbalance"),
        (["data.labels=[1,2]", "data.imbalance=10"], "Drop one"),
    ],
)
def test_a_tail_that_cannot_be_cut_is_refused(keys, words, refusal):
    assert words in refusal("train", "ssl/digits", *keys)
