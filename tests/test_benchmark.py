"""The benchmark runs, and counts the arithmetic that the manual says each form saves. No test looks at a clock."""

import pytest
import torch

from scripts.benchmark import contender
from scripts.benchmark.__main__ import METHODS
from tests.helpers import tiny


@pytest.mark.parametrize(("task", "method"), [(task, method) for task in METHODS for method in METHODS[task]])
def test_our_step_takes_no_more_arithmetic_than_its_baseline_and_each_cheaper_form_less(task, method, monkeypatch):
    monkeypatch.setattr(contender, "SHORTEST_SAMPLE", 1e-3)
    monkeypatch.setattr(contender, "LOADED_BATCHES", 2)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    baseline, cheaper = METHODS[task][method]

    def flops(form, plain=None):
        entrant = contender.Contender(tiny(task, method, "model.name=wrn-10-2", "batch_size=8", *form.split()), plain)
        entrant.time()
        footprint = entrant.footprint()
        assert footprint.tensor_bytes > 0
        return footprint.flops

    ours = [flops(form) for form in ["", *cheaper]]
    assert ours == sorted(set(ours), reverse=True)
    assert ours[0] <= flops("", baseline)
