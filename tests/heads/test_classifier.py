import json

import numpy as np
import pytest
import torch
from scipy.special import logsumexp, softmax
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch.nn.functional import normalize

from lowland import FewLabelClassifier
from lowland.heads import auto as auto_module
from lowland.heads.linear import regressed
from tests.helpers import record_calls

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
    return {"classes": range(CLASSES), "texts": 10 * texts}


def few(truth, per_class, labeled=range(CLASSES)):
    labels = np.full(len(truth), -1)
    for label in labeled:
        labels[(truth == label).nonzero()[:per_class, 0]] = label
    return labels


def auto(features, truth, per_class=0, names=None, labeled=range(CLASSES), **params):
    return FewLabelClassifier(other=CLASSES, **params).fit(features, few(truth, per_class, labeled), **names or {})


def share(classifier, word):
    return sum(each for (source, _), each in classifier.blend_.items() if word in source)


@parametrize_with_checks(
    [FewLabelClassifier(), FewLabelClassifier(kind="propagate")],
    expected_failed_checks=lambda _: {"check_classifiers_classes": "-1 is no class"},
)
def test_it_passes_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("form", [list, np.array, lambda labels: np.array(labels, object)])
def test_labels_may_be_names_beside_minus_one(form):
    features, truth = clusters(range(3), noise=0.1)
    words = np.array(["pear", "apple", "quince"])
    labels = form([words[label].item() if label >= 0 else -1 for label in few(truth, 2)])
    classifier = FewLabelClassifier().fit(features.numpy(), labels)
    assert classifier.classes_.tolist() == ["apple", "pear", "quince"]
    assert classifier.score(features.numpy(), words[truth]) > 0.99


def test_it_is_searched_in_a_pipeline_and_every_parameter_can_be_stored():
    features, truth = clusters(range(3), 10)
    search = GridSearchCV(make_pipeline(Normalizer(), FewLabelClassifier()), {"fewlabelclassifier__penalty": [0.1, 1]})
    assert search.fit(features.numpy(), truth.numpy()).best_score_ > 0.8
    assert json.loads(json.dumps(FewLabelClassifier(neighbors=7).get_params()))["neighbors"] == 7


@pytest.mark.parametrize(
    ("params", "arguments", "said"),
    [
        ({"kind": "best"}, {}, "kind must be one of"),
        ({"kind": "text"}, {}, "needs both"),
        ({"widths": [3, 4]}, {}, "add up to 7"),
        ({}, {"classes": [0, 7]}, "lacks: 1"),
        ({}, {"classes": [0, 1], "texts": np.ones((3, WIDTH))}, "a row for each"),
        ({}, {"groups": [1, 2]}, "inconsistent numbers"),
    ],
)
def test_wrong_arguments_are_named(params, arguments, said):
    with pytest.raises(ValueError, match=said):
        FewLabelClassifier(**params).fit(*clusters([0, 1], 5), **arguments)


def test_a_group_is_never_scored_by_its_own_rows():
    patients = np.arange(120) % 20
    features, labels = torch.randn(20, WIDTH)[patients] + 0.4 * torch.randn(120, WIDTH), patients % 2
    classifier = FewLabelClassifier(join_near_copies=False)
    assert classifier.fit(features, labels).cross_validate().accuracy > 0.9
    assert classifier.fit(features, labels, groups=[f"p{each}" for each in patients]).cross_validate().accuracy < 0.75


@pytest.mark.parametrize("width", [5, 50])
def test_the_regression_is_that_of_scikit_learn(width):
    features, targets, weights = torch.randn(30, width) * 3 + 1, torch.randn(30, 2), torch.rand(30)
    variance = np.cov(features.T, aweights=weights, ddof=0).trace()
    expected = Ridge(0.04 * variance * weights.sum().item()).fit(features, targets, weights).predict(features)
    np.testing.assert_allclose(regressed(features, targets, weights, 0.04)(features).detach(), expected, atol=1e-4)


def test_evidence_is_a_bayes_factor_in_which_classes_count_equally():
    logits, labels = torch.randn(6, 3), torch.tensor([0, 0, 0, 0, 2, 2])
    chances = [
        0.98 * softmax(each * logits.numpy(), 1)[range(6), labels] + 0.02 / 3
        for each in auto_module.INVERSE_TEMPERATURES
    ]
    likelihoods = [3 * np.log(each[:4]).mean() + 3 * np.log(each[4:]).mean() for each in chances]
    expected = logsumexp(likelihoods, b=1 / len(likelihoods)) - 6 * np.log(1 / 3)
    assert auto_module.evidence(logits, labels) == pytest.approx(expected, abs=1e-4)


def test_the_pool_mends_rough_names_with_no_label():
    rough, test, pool = names(error=0.25), clusters(range(CLASSES)), clusters(range(CLASSES))
    classifier = auto(*pool, names=rough)
    assert len(classifier.classes_) == CLASSES
    assert classifier.score(*test) > auto(*pool, names=rough, kind="text").score(*test) + 0.05


def test_a_class_that_the_pool_lacks_still_goes_by_its_name():
    rough, test, pool = names(error=0.1), clusters(range(CLASSES), each=500), clusters([0, 1])
    assert auto(*pool, names=rough).score(*test) > auto(*pool, names=rough, kind="text").score(*test) - 0.01


def test_a_class_with_no_label_goes_by_its_name():
    assert auto(*clusters(range(CLASSES)), 5, names(), labeled=[0, 1]).score(*clusters([2, 3])) > 0.95


def test_wrong_names_count_for_nothing():
    pool = clusters(range(CLASSES))
    with_names, without = (auto(*pool, 3, each) for each in (names(order=[1, 2, 3, 0]), None))
    assert share(with_names, "names") == 0
    np.testing.assert_allclose(with_names.coef_, without.coef_, atol=1e-5)


def test_a_pool_counts_where_its_clusters_are_the_classes():
    pool, test = clusters(range(CLASSES), noise=0.28), clusters(range(CLASSES), noise=0.28)
    assert auto(*pool, 4).score(*test) > auto(*pool, 4, kind="probe").score(*test) + 0.05


def test_a_pool_whose_clusters_are_something_else_does_not_count():
    truth, batches = torch.arange(800) % CLASSES, torch.randint(10, 48, (800,))
    features = 0.5 * torch.eye(WIDTH)[truth] + 0.05 * torch.randn(800, WIDTH)
    features[:, 10:] += 0.2 * torch.randn(48, 38)[batches]
    assert share(auto(features, truth, 10), "unlabeled") < 0.1


def test_a_backbone_that_sees_only_noise_is_left_out():
    features, truth = clusters(range(CLASSES), noise=0.25)
    features = torch.cat([features, torch.randn(len(truth), 4)], 1)
    blend = auto(features, truth, 10, widths=[WIDTH, 4]).blend_
    assert blend[auto_module.LABELS, 0] > 4 * (blend[auto_module.LABELS, None] + blend[auto_module.LABELS, 1])


def domains(new=300):
    """Three labeled domains and a new one, each of which has its classes in slightly other places."""
    features, truth = clusters(range(CLASSES), each=300, noise=0.1)
    places = np.arange(len(truth)) // 300
    features = normalize(features + 0.25 * torch.randn(4, CLASSES, WIDTH)[places, truth])
    return features[: 900 + new], np.where(places < 3, truth, -1)[: 900 + new], places[: 900 + new]


@pytest.mark.parametrize("adapt", [False, True])
def test_a_fold_has_no_part_in_the_choice_that_it_scores(adapt):
    (features, labels, places), texts = domains(new=40), names(error=0.1)
    relabeled = np.where(places == 1, np.roll(labels, 1), labels)
    first, second = (
        FewLabelClassifier(adapt=adapt).fit(features, each, domains=places, **texts).cross_validate().logits
        for each in (labels, relabeled)
    )
    assert torch.equal(first[300:600], second[300:600])
    assert not torch.equal(first[:300], second[:300])


@pytest.mark.parametrize(("adapt", "without", "rows"), [(False, [], 940), (True, [], 40), (True, [1], 40)])
def test_adapting_corrects_the_names_on_the_new_domain_or_on_as_much_of_a_fold(adapt, without, rows, monkeypatch):
    features, labels, places = domains(new=40)
    calls = record_calls(monkeypatch, auto_module.AutoHead, "_from_names")
    FewLabelClassifier(adapt=adapt).fit(features, labels, domains=places, **names(error=0.1))
    own = places[calls[2 if without else 0][0][1]]  # all rows come first, and then each fold in turn
    assert (len(own), set(own)) == (rows, set(without or ([3] if adapt else range(4))))


@pytest.mark.parametrize(("per_class", "named"), [(5, False), (5, True), (0, True)])
def test_junk_is_found_unasked_and_its_like_is_other(per_class, named):
    classifier = auto(*clusters(range(7), noise=0.12), per_class, names() if named else None)
    assert classifier.score(*clusters(range(7), noise=0.12)) > 0.97


def test_with_no_label_for_other_none_is_predicted():
    features, truth = clusters(range(7), noise=0.12)
    assert FewLabelClassifier().fit(features, few(truth, 5)).classes_.tolist() == list(range(CLASSES))


@pytest.mark.parametrize("noise", [0.1, 0.2, 0.4])
def test_a_clean_pool_has_no_junk(noise):
    assert not auto(*clusters(range(CLASSES), noise=noise), 5).is_other_.any()


def test_another_camera_is_no_junk():
    features, truth = clusters(range(CLASSES), noise=0.05)
    features[:, 20] += 3
    features[200:, 21] += 2
    assert not auto(features, truth, 5).is_other_.any()


def test_labels_of_other_find_junk_that_is_too_near_to_be_found_unasked():
    features, truth = clusters(range(5), noise=0.1)
    features[:, 20] += 3
    assert not auto(features, truth, 5).is_other_.any()
    assert auto(features, truth, 5, labeled=range(5)).score(features, truth) > 0.97


@pytest.mark.parametrize("per_class", [0, 5])
def test_labels_do_not_hide_junk_that_looks_like_a_class_but_fits_no_name(per_class):
    features, truth = clusters([0, 1, 2, 3, 0], noise=0.05)
    is_junk = torch.arange(len(truth)) % 5 == 4
    features[:, 30] += torch.where(is_junk, 0.0, 0.3)  # all that tells the junk from class 0
    texts = names()["texts"] + 40 * torch.eye(WIDTH)[30]
    classifier = auto(features, truth.where(~is_junk, CLASSES), per_class, names() | {"texts": texts})
    assert (classifier.is_other_ == is_junk.numpy()).mean() > 0.97


@pytest.mark.filterwarnings("error")
def test_one_label_for_each_of_many_classes_gives_no_warning():
    assert len(FewLabelClassifier(kind="probe").fit(torch.randn(30, WIDTH), range(30)).classes_) == 30


@pytest.mark.parametrize("blank", [None, float("nan"), ""])
def test_a_blank_among_names_is_no_label_and_is_not_scored(blank):
    features, truth = clusters(range(2), 20)
    names = [["cat", "dog"][label] if row % 3 == 0 else blank for row, label in enumerate(truth)]
    classifier = FewLabelClassifier().fit(features, names)
    assert (classifier.classes_.tolist(), classifier.score(features, names)) == (["cat", "dog"], 1)


def test_labels_that_would_change_their_type_or_show_one_class_are_refused():
    features, truth = clusters(range(2), 20)
    with pytest.raises(ValueError, match="same type"):
        FewLabelClassifier(other="junk").fit(features, truth)
    with pytest.raises(ValueError, match="2 classes"):
        FewLabelClassifier().fit(features, -truth, classes=[0, 1])


@pytest.mark.parametrize("none", [-1, None])
def test_a_listed_class_is_never_read_as_no_label(none):
    features = np.random.default_rng(0).normal(size=(30, 4)) + 6 * np.eye(4)[np.arange(30) % 2]
    plain = FewLabelClassifier().fit(features, ["a", "b"] * 5 + [none] * 20)
    signed = FewLabelClassifier().fit(features, ["-1", "1"] * 5 + [none] * 20, classes=["-1", "1"])
    np.testing.assert_allclose(signed.predict_proba(features), plain.predict_proba(features))
    assert signed.score(features[:3], ["-1", "-1", none]) == 0.5


def test_a_blank_is_no_label_where_minus_one_is_a_class():
    features = np.random.default_rng(0).normal(size=(30, 4)) + 6 * np.eye(4)[np.arange(30) % 2]
    plain = FewLabelClassifier().fit(features, [0, 1] * 5 + [-1] * 20)
    signed = FewLabelClassifier().fit(features, [-1, 1] * 5 + [None] * 20, classes=[-1, 1])
    np.testing.assert_allclose(signed.predict_proba(features), plain.predict_proba(features))
    assert signed.score(features[:4], [-1, -1, None, None]) == 0.5
    assert signed.score(features[:4], [-1, None, -1, None]) == 1
