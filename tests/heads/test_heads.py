import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode

from lowland.heads import graph
from lowland.heads.graph import Pool, nearest, neighbor_graph, principal_axes, smoothed
from lowland.heads.linear import discriminant, logistic_head, propagated_head, validated_head
from lowland.heads.what_to_label import most_useful


def points_of(count, width=6, seed=0):
    return normalize(torch.randn(count, width, generator=torch.Generator().manual_seed(seed)))


def propagated(features, labels, classes):
    return propagated_head(features, Pool.of(features, classes), labels, classes)


def clusters(sizes, seed, spread=0.25, width=32):
    """With a few directions of large noise that say nothing of the class."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(labels), width, generator=generator) * torch.tensor([spread] * (width - 3) + [0.8] * 3)
    return torch.eye(width)[labels] * 1.5 + noise, labels


@pytest.mark.parametrize(("rows", "count"), [(50, 5), (33, 20), (17, 3), (4, 10)])
def test_the_search_in_blocks_finds_what_the_dense_matrix_has(rows, count, monkeypatch):
    monkeypatch.setattr(graph, "BLOCK", 16)
    points = points_of(rows)
    expected = (points @ points.T).fill_diagonal_(-2).topk(min(count, rows - 1))
    values, indices = nearest(points, count)
    torch.testing.assert_close(values, expected.values)
    assert torch.equal(indices, expected.indices)


def test_smoothing_solves_the_dense_system():
    points, values = points_of(40), points_of(40, 3, seed=1)
    cosines = (points @ points.T).fill_diagonal_(-2).numpy()
    weights = np.where(cosines >= np.sort(cosines)[:, [-4]], cosines.clip(0) ** 3, 0)
    weights = weights + weights.T
    dense = weights / np.sqrt(np.outer(weights.sum(1), weights.sum(1)))
    expected = np.linalg.solve(np.eye(40) - 0.9 * dense, 0.1 * values.numpy())
    np.testing.assert_allclose(smoothed(neighbor_graph(points, 4), values, 0.9, steps=200), expected, atol=1e-5)


@pytest.mark.parametrize("rows", [10, 100])
def test_the_principal_axes_are_scikit_learns(rows):
    features = clusters([rows] * 2, seed=0)[0] + 3
    ours, theirs = principal_axes(features, 4).numpy(), PCA(4, svd_solver="full").fit(features.numpy()).components_
    np.testing.assert_allclose(ours @ ours.T, theirs.T @ theirs, atol=1e-3)


def test_an_average_over_neighbors_keeps_a_constant_and_mends_a_lone_mistake():
    features, labels = clusters([40, 40], seed=0, spread=0.1)
    pool, values = Pool.of(features[:, :-3], 2), labels[:, None].float()
    torch.testing.assert_close(pool.averaged(torch.full((80, 1), 3.0), steps=2), torch.full((80, 1), 3.0))
    values[0] = 1
    assert torch.equal(pool.averaged(values, steps=1)[:, 0].round().long(), labels)


def test_no_tensor_grows_faster_than_the_images(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            if isinstance(result, torch.Tensor) and result.layout == torch.strided:
                self.size = max(self.size, result.numel())
            return result

    monkeypatch.setattr(graph, "BLOCK", 128)
    features, labels = clusters([500] * 4, seed=0)
    with Largest() as largest:
        propagated(features, labels.where(torch.arange(2000) % 100 == 0, -1), 4)
    assert features.numel() <= largest.size <= 2 * features.numel()


def test_the_probe_is_scikit_learns_logistic_regression():
    features, labels = clusters([20, 8, 5], seed=0, spread=1.0)
    inputs = (features - features.mean(0)).double()
    inputs /= inputs.square().sum(1).mean().sqrt()
    theirs = LogisticRegression(C=1 / (0.1 + 33 * 3e-4), class_weight="balanced", tol=1e-9)
    found = logistic_head(features, labels, 3)(features).softmax(1).detach()
    np.testing.assert_allclose(found, theirs.fit(inputs, labels).predict_proba(inputs), atol=2e-3)


def test_the_discriminant_is_scikit_learns_with_equal_priors():
    features, labels = clusters([30, 30, 30], seed=0, spread=1.0, width=10)
    theirs = LinearDiscriminantAnalysis("lsqr", shrinkage=0.3 + 0.7 * 10 / 100).fit(features.double(), labels)
    found = discriminant(features, labels, torch.ones(90), 3, 0.3)(features).softmax(1).detach()
    np.testing.assert_allclose(found, theirs.predict_proba(features.double()), atol=1e-4)


@pytest.mark.parametrize("sizes", [[150] * 4, [400, 150, 50, 20]])
def test_unlabeled_images_help_with_even_and_uneven_classes(sizes):
    gains = []
    for seed in range(4):
        (features, labels), (tested, truth) = clusters(sizes, seed), clusters([200] * 4, seed + 10)
        known = torch.cat([torch.arange(size) < 2 for size in sizes])
        heads = propagated(features, labels.where(known, -1), 4), logistic_head(features[known], labels[known], 4)
        ours, alone = ((head(tested).argmax(1) == truth).double().mean() for head in heads)
        gains.append(ours - alone)
    assert np.mean(gains) > 0.03


@pytest.mark.parametrize("features", [torch.zeros(9, 4), points_of(3), points_of(2).repeat(5, 1)])
def test_few_or_equal_images_give_a_finite_head_and_distinct_picks(features):
    labels = torch.tensor([0, 1] + [-1] * (len(features) - 2))
    assert propagated(features, labels, 2)(features).isfinite().all()
    picks = most_useful(Pool.of(features, 2).points, labels.numpy() >= 0, len(features))
    assert sorted(picks) == list(range(2, len(features)))


@pytest.mark.parametrize("seed", range(3))
def test_the_first_picks_reach_every_class_and_the_next_those_without_a_label(seed):
    features, labels = clusters([200, 100, 50, 25, 25], seed, spread=0.1)
    points = Pool.of(features[:, :-3], 5).points
    assert set(labels[most_useful(points, np.zeros(400, bool), 10)].tolist()) == set(range(5))
    labeled = (labels < 2) & (torch.arange(400) % 25 == 0)
    picks = most_useful(points, labeled.numpy(), 6, torch.where(labels[:, None] < 2, torch.eye(2)[0], 0.5))
    assert not labeled[picks].any()
    assert set(labels[picks].tolist()) >= {2, 3, 4}


def test_more_picks_than_one_sample_gives_are_distinct(monkeypatch):
    monkeypatch.setattr("lowland.heads.what_to_label.MOST_CANDIDATES", 20)
    decided = np.arange(100) < 30
    assert sorted(most_useful(points_of(100), decided, 70)) == list(range(30, 100))
    assert decided.sum() == 30


@pytest.mark.parametrize("width", [16, 33])
def test_the_approximate_search_finds_nearly_all_neighbors_and_the_same_each_time(width, monkeypatch):
    points = points_of(3000, width)
    _, exact = nearest(points, 5)
    monkeypatch.setattr(graph, "MOST_SEARCHED_EXACTLY", 100)
    values, found = nearest(points, 5)
    assert (found[:, :, None] == exact[:, None]).any(2).float().mean() > 0.95
    assert (values - (points[found] * points[:, None]).sum(2)).abs().mean() < 0.005
    assert torch.equal(found, nearest(points, 5)[1])


def test_validation_images_lower_the_penalty_only_where_that_helps():
    """Two classes differ along a direction of little spread, which a strong penalty hides behind a noisy one."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(4000) % 2
    features = torch.randn(4000, 2, generator=generator) * torch.tensor([1, 0.001]) + labels[:, None] * torch.tensor(
        [1, 0.006]
    )
    train, val = slice(3000), slice(3000, None)
    usual = logistic_head(features[train], labels[train], 2)
    picked = validated_head(features[train], labels[train], 2, features[val], labels[val].numpy())
    right = [(head(features[val]).argmax(1) == labels[val]).float().mean() for head in (usual, picked)]
    assert right[1] > right[0] + 0.02
    agreeing = validated_head(features[train], labels[train], 2, features[val], usual(features[val]).argmax(1).numpy())
    assert torch.equal(agreeing.weight, usual.weight)
