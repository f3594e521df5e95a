import pytest
import torch

from lowland.heads.appearance import Appearance, class_sums
from tests.heads.test_classifier import CLASSES, WIDTH, clusters, seeded  # noqa: F401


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


def test_a_class_is_called_mixed_once_in_a_hundred_by_chance_and_nearly_always_with_a_new_kind():
    spreads, center = 0.1 / torch.arange(1, 33).sqrt(), torch.eye(32)[31]

    def is_mixed(strangers):
        old, new = center + spreads * torch.randn(16, 32), center + spreads * torch.randn(60, 32)
        new[:strangers, 20] += 0.4
        appearance = appearance_of(old, torch.zeros(16, dtype=torch.long))
        return len(appearance.mixed_classes(*class_sums(new, torch.zeros(60, dtype=torch.long), CLASSES)))

    assert 1 <= sum(is_mixed(0) for _ in range(1000)) <= 25
    assert sum(is_mixed(25) for _ in range(100)) >= 95
