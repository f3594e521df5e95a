from types import SimpleNamespace

import pytest
import torch

from lowland.common.data.batches import Batch
from lowland.ssl.fixmatch import FixMatch
from tests.helpers import context_for

WEAK = torch.tensor([[0.96, 0.03, 0.01], [0.5, 0.3, 0.2], [0.01, 0.01, 0.98], [0.06, 0.94, 0.0]])


@pytest.mark.parametrize(
    ("settings", "accepted", "divisor"),
    [
        ({}, {0: 0, 2: 2}, 4),
        ({"mean_over": "accepted"}, {0: 0, 2: 2}, 2),
        ({"threshold": 0.9, "weight": 2.0}, {0: 0, 2: 2, 3: 1}, 2),
        ({"threshold": 1.0, "mean_over": "accepted"}, {}, 1),
    ],
)
def test_the_loss_is_its_formula(settings, accepted, divisor):
    batch = Batch([torch.zeros(2)], torch.tensor([1, 2]), [torch.zeros(4)], [torch.zeros(4)], torch.arange(4))
    clean = SimpleNamespace(constant=torch.cat([torch.zeros(2, 3), WEAK.log()]))
    goal = FixMatch(**settings).goal(batch, clean, context_for(3))
    logits = torch.randn(6, 3)
    surprise, terms = -logits.softmax(1).log(), goal.terms(logits)
    assert terms["labeled"].item() == pytest.approx((surprise[0, 1] + surprise[1, 2]).item() / 2)
    assert terms["unlabeled"].item() == pytest.approx(
        float(sum(surprise[2 + i, c] for i, c in accepted.items())) / divisor
    )
