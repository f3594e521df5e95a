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
