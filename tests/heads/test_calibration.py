import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from lowland.heads import validation
from lowland.heads.calibration import HeldOut, confidence_of, fit_temperature, recall_threshold
from lowland.heads.validation import Folds, accuracy_interval, held_out_logits


def drawn(count, seed, temperature=1.0):
    """Logits that are too sharp by `temperature`, and labels that follow the true probabilities."""
    generator = torch.Generator().manual_seed(seed)
    logits = 4 * torch.randn(count, 5, generator=generator)
    return temperature * logits, logits.softmax(1).multinomial(1, generator=generator)[:, 0]


def calibrated(logits, labels):
    temperature, rows, predicted = fit_temperature(logits, labels), np.arange(len(labels)), logits.argmax(1).numpy()
    return HeldOut(temperature, "test", None, rows, labels.numpy(), predicted, confidence_of(logits, temperature))


@pytest.mark.parametrize("temperature", [0.1, 1, 7])
def test_the_temperature_is_the_one_that_the_labels_were_drawn_with(temperature):
    assert fit_temperature(*drawn(20_000, 0, temperature)) == pytest.approx(temperature, rel=0.03)


@pytest.mark.parametrize(("count", "recall"), [(22, 0.9), (100, 0.9), (400, 0.99)])
def test_a_recall_falls_short_in_at_most_one_run_of_ten(count, recall):
    """On uniform scores, the recall of a threshold is one less the threshold."""
    random = np.random.default_rng(0)
    short = np.mean([1 - recall_threshold(random.random(count), recall) < recall for _ in range(2000)])
    assert 0.04 < short < 0.115


def test_a_few_right_answers_do_not_make_a_model_certain():
    held_out = calibrated(torch.eye(2).repeat(4, 1), torch.arange(8) % 2)
    np.testing.assert_allclose(held_out.confidence, 1 - 1 / 20, atol=1e-4)
    assert np.isinf(held_out.thresholds(0.99, 2)).all()


def test_abstaining_keeps_its_promise_on_fresh_images():
    right, kept = [], []
    for seed in range(20):
        logits, labels = drawn(200, seed, temperature=3)
        held_out = calibrated(logits, labels)
        logits, labels = drawn(5000, 100 + seed, temperature=3)
        confidence, predicted = (logits / held_out.temperature).softmax(1).max(1)
        keeps = confidence >= torch.from_numpy(held_out.thresholds(0.95, 5))[predicted]
        right.append((predicted == labels)[keeps].double().mean())
        kept.append(keeps.double().mean())
    assert 0.95 < np.mean(right) < 0.985
    assert np.mean(kept) > 0.3


@pytest.mark.parametrize("hits", [0, 1, 31, 40])
def test_the_interval_of_independent_images_is_scipys(hits, monkeypatch):
    monkeypatch.setattr(validation, "FOLD_DEPENDENCE", 1)
    found = accuracy_interval(np.arange(40) < hits, np.arange(40))
    assert found == pytest.approx(tuple(binomtest(hits, 40).proportion_ci()))


@pytest.mark.parametrize("hits", [15, 20])
def test_copies_do_not_narrow_the_interval(hits):
    right, units = np.arange(20) < hits, np.arange(20)
    assert accuracy_interval(right.repeat(5), units.repeat(5)) == pytest.approx(accuracy_interval(right, units))


@pytest.mark.parametrize("seed", range(3))
def test_cross_validation_is_scikit_learns(seed):
    random = np.random.default_rng(seed)
    features, targets, folds = random.normal(size=(40, 3)), random.normal(size=(40, 2)), random.permutation(40) % 4

    def fit(kept):
        ridge, head = Ridge().fit(features[kept], targets[kept]), torch.nn.Linear(3, 2, dtype=torch.float64)
        head.load_state_dict({"weight": torch.tensor(ridge.coef_), "bias": torch.tensor(ridge.intercept_)})
        return head

    scored = np.arange(40) % 5 > 0
    expected = cross_val_predict(Ridge(), features, targets, cv=PredefinedSplit(folds))
    found = held_out_logits(fit, torch.tensor(features), Folds(folds, np.arange(40), np.arange(40), scored))
    np.testing.assert_allclose(found, expected[scored])
