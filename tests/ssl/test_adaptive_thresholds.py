"""Each rule against its formula in plain Python, over many steps of state."""

import math
from collections import Counter
from statistics import fmean, variance
from types import SimpleNamespace

import pytest
import torch

from lowland.common.context import Memory
from lowland.common.data.batches import Batch
from lowland.ssl.flexmatch import FlexMatch
from lowland.ssl.freematch import FreeMatch
from lowland.ssl.softmatch import SoftMatch
from tests.helpers import CPU, context_for

CLASSES, POOL, SIZE = range(3), 20, 12


def top(row):
    return row.index(max(row))


def normalized(values):
    return [value / sum(values) for value in values]


def follow(objective, expected):
    """`expected` gets the rows and both views' probabilities, and gives the weights and any further loss."""
    torch.manual_seed(0)
    memory, seen = Memory(CPU), set()
    for step in range(25):
        weak, strong = 2 * torch.randn(2, 1 + SIZE, 3).double() + torch.tensor([1, 0, -1])
        rows = torch.randint(POOL, (SIZE,))
        batch = Batch([], torch.tensor([1]), [], [], rows)
        goal = objective.goal(batch, SimpleNamespace(constant=weak), context_for(3, step, memory, unlabeled=POOL))
        weak_rows, strong_rows = (logits[1:].softmax(1).tolist() for logits in (weak, strong))
        weights, further = expected(rows.tolist(), weak_rows, strong_rows)
        assert goal.pseudo_labels.weights.tolist() == pytest.approx(weights)
        unlabeled = fmean(-w * math.log(s[top(q)]) for w, q, s in zip(weights, weak_rows, strong_rows, strict=True))
        assert sum(goal.terms(strong).values()).item() == pytest.approx(
            -strong[0].log_softmax(0)[1] + unlabeled + further
        )
        seen |= set(weights)
    assert min(seen) < 0.5 < max(seen)


def test_flexmatch():
    learned = {}

    def expected(rows, weak, strong):
        counts = Counter(learned.values())
        progress = [counts[c] / max(POOL - len(learned), *counts.values(), 0) for c in CLASSES]
        learned.update({row: top(q) for row, q in zip(rows, weak, strict=True) if max(q) >= 0.9})
        return [float(max(q) >= 0.9 * progress[top(q)] / (2 - progress[top(q)])) for q in weak], 0

    follow(FlexMatch(threshold=0.9), expected)


@pytest.mark.parametrize("cap", [1.0, 0.6])
def test_freematch(cap):
    state = SimpleNamespace(confidence=1 / 3, prediction=[1 / 3] * 3, histogram=[1 / 3] * 3)

    def expected(rows, weak, strong):
        state.confidence = min(cap, 0.8 * state.confidence + 0.2 * fmean(map(max, weak)))
        state.prediction = [0.8 * state.prediction[c] + 0.2 * fmean(q[c] for q in weak) for c in CLASSES]
        state.histogram = [0.8 * state.histogram[c] + 0.2 * fmean(top(q) == c for q in weak) for c in CLASSES]
        weights = [float(max(q) >= state.confidence * state.prediction[top(q)] / max(state.prediction)) for q in weak]
        accepted = [s for s, weight in zip(strong, weights, strict=True) if weight]
        votes = [fmean(top(s) == c for s in accepted) for c in CLASSES]
        a = normalized([state.prediction[c] / state.histogram[c] for c in CLASSES])
        b = normalized([fmean(s[c] for s in accepted) / votes[c] if votes[c] else 0 for c in CLASSES])
        return weights, 0.3 * sum(a[c] * math.log(b[c]) for c in CLASSES if b[c])

    follow(FreeMatch(max_threshold=cap, momentum=0.8, fairness=0.3), expected)


def test_softmatch():
    state = SimpleNamespace(prediction=[1 / 3] * 3, mean=1 / 3, variance=1)

    def expected(rows, weak, strong):
        state.prediction = [0.8 * state.prediction[c] + 0.2 * fmean(q[c] for q in weak) for c in CLASSES]
        confidence = [max(normalized([q[c] / 3 / state.prediction[c] for c in CLASSES])) for q in weak]
        state.mean = 0.8 * state.mean + 0.2 * fmean(confidence)
        state.variance = 0.8 * state.variance + 0.2 * variance(confidence)
        return [math.exp(-(min(0, c - state.mean) ** 2) / (2 * state.variance / 4)) for c in confidence], 0

    follow(SoftMatch(momentum=0.8), expected)


def test_freematch_with_no_accepted_image_has_no_gradient():
    memory, logits = Memory(CPU), torch.randn(5, 3, requires_grad=True)
    memory["confidence"] = torch.tensor(0.99)
    batch = Batch([], torch.tensor([1]), [], [], torch.arange(4))
    terms = (
        FreeMatch().goal(batch, SimpleNamespace(constant=torch.zeros(5, 3)), context_for(3, 0, memory)).terms(logits)
    )
    assert torch.autograd.grad(terms["fairness"] + terms["unlabeled"], logits)[0].tolist() == [[0] * 3] * 5
