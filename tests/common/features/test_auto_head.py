from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import logsumexp, softmax
from sklearn.linear_model import Ridge
from torch.nn.functional import normalize, pad

from lowland.common.features import choice, other
from lowland.common.features.appearance import Appearance, class_sums
from lowland.common.features.auto import AutoHead, Names
from lowland.common.features.graph import smoothed_features
from lowland.common.features.heads import linear, logistic_head, regressed

WIDTH, CLASSES = 48, 4


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def clusters(kinds, each=100, noise=0.2):
    """Each kind of image lies along an axis of its own."""
    truth = torch.tensor(kinds).repeat(each)
    return normalize(torch.eye(WIDTH)[truth] + noise * torch.randn(len(truth), WIDTH)), truth.clamp(max=CLASSES)


def names(order=range(CLASSES), error=0.0):
    texts = torch.eye(WIDTH)[list(order)] + error * torch.randn(CLASSES, WIDTH)
    return Names(linear(10 * texts, torch.zeros(CLASSES)), linear(torch.zeros(1, WIDTH), torch.tensor([2.0])))


def auto(features, truth, per_class=0, names=None, blocks=(slice(0, WIDTH),), labeled=range(CLASSES)):
    labels, folds = torch.full_like(truth, -1), np.full(len(truth), -1)
    for label in labeled:
        rows = (truth == label).nonzero()[:per_class, 0]
        labels[rows], folds[rows] = label, np.arange(len(rows)) % 5
    points, origins = smoothed_features(features, CLASSES), np.arange(len(truth))
    return AutoHead(features, points, labels, labels < 0, labels >= 0, folds, origins, CLASSES, list(blocks), names)


def accuracy(head, features, truth):
    return (head(features).argmax(1) == truth).float().mean().item()


def share(blend, word):
    return sum(each for (source, _), each in blend.items() if word in source)


def test_the_regression_is_that_of_scikit_learn():
    features, targets, weights = torch.randn(30, 5) * 3 + 1, torch.randn(30, 2), torch.rand(30)
    variance = np.cov(features.T, aweights=weights, ddof=0).diagonal().mean()
    expected = Ridge(0.4 * variance * weights.sum().item()).fit(features, targets, weights).predict(features)
    np.testing.assert_allclose(regressed(features, targets, weights, 0.4)(features).detach(), expected, atol=1e-5)


def test_evidence_is_a_bayes_factor_in_which_classes_count_equally():
    logits, labels = torch.randn(6, 3), torch.tensor([0, 0, 0, 0, 2, 2])
    chances = [0.98 * softmax(each * logits.numpy(), 1)[range(6), labels] + 0.02 / 3 for each in choice.SHARPNESS]
    likelihoods = [3 * np.log(each[:4]).mean() + 3 * np.log(each[4:]).mean() for each in chances]
    expected = logsumexp(likelihoods, b=1 / len(likelihoods)) - 6 * np.log(1 / 3)
    assert choice.evidence(logits, labels) == pytest.approx(expected, abs=1e-4)


def test_the_pool_mends_rough_names_with_no_label():
    rough, test = names(error=0.25), clusters(range(CLASSES))
    head = auto(*clusters(range(CLASSES)), names=rough).fit().head
    assert head.out_features == CLASSES
    assert accuracy(head, *test) > accuracy(rough.classes, *test) + 0.05


def test_a_class_that_the_pool_lacks_still_goes_by_its_name():
    rough, test = names(error=0.1), clusters(range(CLASSES), each=500)
    assert accuracy(auto(*clusters([0, 1]), names=rough).fit().head, *test) > accuracy(rough.classes, *test) - 0.01


def test_a_class_with_no_label_goes_by_its_name():
    head = auto(*clusters(range(CLASSES)), 5, names(), labeled=[0, 1]).fit().head
    assert accuracy(head, *clusters([2, 3])) > 0.95


def test_wrong_names_count_for_nothing():
    pool = clusters(range(CLASSES))
    with_names, without = (auto(*pool, 3, each).fit() for each in (names(order=[1, 2, 3, 0]), None))
    assert share(with_names.blend, "names") == 0
    torch.testing.assert_close(with_names.head.weight, without.head.weight)


def test_a_pool_counts_where_its_clusters_are_the_classes():
    pool, test = clusters(range(CLASSES), noise=0.28), clusters(range(CLASSES), noise=0.28)
    fitted = auto(*pool, 4)
    alone = logistic_head(pool[0][fitted.labels >= 0], pool[1][fitted.labels >= 0], CLASSES)
    assert accuracy(fitted.fit().head, *test) > accuracy(alone, *test) + 0.05


def test_a_pool_whose_clusters_are_something_else_does_not_count():
    truth, batches = torch.arange(800) % CLASSES, torch.randint(10, 48, (800,))
    features = 0.5 * torch.eye(WIDTH)[truth] + 0.05 * torch.randn(800, WIDTH)
    features[:, 10:] += 0.2 * torch.randn(48, 38)[batches]
    assert share(auto(features, truth, 10).fit().blend, "unlabeled") < 0.1


def test_a_backbone_that_sees_only_noise_is_left_out():
    features, truth = clusters(range(CLASSES), noise=0.1)
    features = pad(features, (0, 10)) + pad(2 * torch.randn(len(truth), 10), (WIDTH, 0))
    blend = auto(features, truth, 5, blocks=(slice(0, WIDTH), slice(WIDTH, WIDTH + 10))).fit().blend
    assert sum(each for (_, backbone), each in blend.items() if backbone == 0) > 0.8


def test_a_fold_has_no_part_in_the_choice_that_it_scores():
    pool = clusters(range(CLASSES), noise=0.3)
    first, second = (auto(*pool, 5, names()) for _ in range(2))
    second.labels[second.folds == 2] = second.labels[second.folds == 2].roll(1)
    assert torch.equal(first.fit(frozenset([2])).head.weight, second.fit(frozenset([2])).head.weight)
    assert not torch.equal(first.fit().head.weight, second.fit().head.weight)


def domains(new):
    """Three labeled domains and a new one, each of which has its classes in slightly other places."""
    features, truth = clusters(range(CLASSES), each=300, noise=0.1)
    folds = np.arange(len(truth)) // 300
    features = normalize(features + 0.25 * torch.randn(4, CLASSES, WIDTH)[folds, truth])
    is_new = torch.from_numpy(folds == 3)
    head = auto(features, truth, names=names(error=0.1))
    head.labels, head.scored, head.folds = truth.masked_fill(is_new, -1), ~is_new, np.where(is_new, -1, folds)
    head.may_be_other, head.new_domain = torch.zeros_like(is_new), np.flatnonzero(is_new)[:new]
    return head, features[is_new], truth[is_new]


def test_adapting_corrects_the_names_on_the_new_domain_alone():
    adapting, features, _ = domains(new=300)
    expected = adapting._from_names_and_pool(adapting.names.classes, torch.arange(900, 1200))(features)
    found = adapting._heads(frozenset()).by_source[choice.NAMES_AND_POOL, None](features)
    assert torch.equal(found.argmax(1), expected.argmax(1))
    torch.testing.assert_close(normalize(found - found.mean(1, True)), normalize(expected - expected.mean(1, True)))


def test_a_fold_stands_in_for_the_new_domain_at_its_size_and_without_its_labels():
    adapting, *_ = domains(new=40)
    assert adapting.folds[adapting._adapted_to(frozenset([1]), adapting._rows(frozenset([1])))].tolist() == [1] * 40
    relabeled = replace(adapting, labels=adapting.labels.clone(), _fitted={})
    relabeled.labels[300:600] = relabeled.labels[300:600].roll(1)
    assert torch.equal(*(each.fit(frozenset([1])).head.weight for each in (adapting, relabeled)))


@pytest.mark.parametrize(("per_class", "named"), [(5, False), (5, True), (0, True)])
def test_junk_is_found_unasked_and_its_like_is_other(per_class, named):
    head = auto(*clusters(range(7), noise=0.12), per_class, names() if named else None).fit().head
    assert accuracy(head, *clusters(range(7), noise=0.12)) > 0.97


@pytest.mark.parametrize("noise", [0.1, 0.2, 0.4])
def test_a_clean_pool_has_no_junk(noise):
    assert not auto(*clusters(range(CLASSES), noise=noise), 5).fit().is_other.any()


def test_another_camera_is_no_junk():
    features, truth = clusters(range(CLASSES), noise=0.05)
    features[:, 20] += 3
    features[200:, 21] += 2
    assert not auto(features, truth, 5).fit().is_other.any()


def test_labels_of_other_find_junk_that_is_too_near_to_be_found_unasked():
    features, truth = clusters(range(5), noise=0.1)
    features[:, 20] += 3
    assert not auto(features, truth, 5).fit().is_other.any()
    assert accuracy(auto(features, truth, 5, labeled=range(5)).fit().head, features, truth) > 0.97


def appearance_of(features, predicted):
    return Appearance.of(features, predicted, CLASSES, domains=0 * predicted)


def differs(appearance, features, predicted):
    return appearance.differs(*class_sums(features, predicted, CLASSES))


@pytest.mark.parametrize(("each", "kinds", "count"), [(3, [0], 300), (3, range(4), 1), (50, [1, 2], 5), (50, [3], 300)])
def test_like_images_never_differ_whatever_their_classes_and_number(each, kinds, count):
    for _ in range(50):
        assert not differs(appearance_of(*clusters(range(CLASSES), each)), *clusters(kinds, count))


def test_images_differ_where_they_are_shifted_or_of_classes_that_were_not_scored():
    appearance, (features, predicted) = appearance_of(*clusters([0, 1], 10)), clusters([0, 1], 20)
    assert differs(appearance, features + 0.5 * torch.eye(WIDTH)[9], predicted)
    assert differs(appearance, *clusters([3], 20))


def test_a_stray_is_junk_unless_a_labeled_image_lies_as_far_out():
    features, guesses = clusters([0, 1, 2], 30, noise=0.05)
    is_other, labeled = guesses == 2, (torch.arange(90) < 12) & (guesses < 2)
    features[is_other] = normalize(torch.randn(30, WIDTH))
    features[[30, 40]] = torch.eye(WIDTH)[[8, 9]]
    assert (other.strays(features, guesses, is_other, labeled) & ~is_other).nonzero()[:, 0].tolist() == [30, 40]
    labeled[30] = True
    assert not (other.strays(features, guesses, is_other, labeled) & ~is_other).any()
