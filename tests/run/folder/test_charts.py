"""What the log and TensorBoard show of why a run fails."""

import re

import pytest
import torch
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.nn.functional import cross_entropy

import lowland
from lowland.models.scoring import by_class, shared_outputs
from lowland.run.folder.tracking import curves
from lowland.run.selection import Selection
from tests.helpers import board_of, log_of, record_calls, tiny


def test_the_log_has_the_models_own_figures_and_each_chart_has_curves(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Selection, "evaluate")
    result = lowland.train(*tiny("ssl", "fixmatch", "evaluate_every=null", "data.val=0.05"), out=tmp_path)
    selection, last, board = calls[-1][0][0], log_of(tmp_path)[-1], board_of(tmp_path)
    rows = selection.experiment.split.test
    logits = shared_outputs(selection.average.model, selection.inputs, rows, workers=0)
    labels = torch.from_numpy(selection.experiment.table.labels[rows])
    assert last["held_out_loss/test"] == pytest.approx(cross_entropy(logits, labels).item())
    assert last["predictions/test"] == pytest.approx((logits.argmax(1).bincount(minlength=10) / len(rows)).tolist())
    assert last["class_accuracy/test"] == list(result.class_accuracy.values())
    assert last["pseudo_labels/largest_class"] == max(last["pseudo_labels/guesses"])
    assert board.Scalars("by_class/class_accuracy/test/7")[-1].value == pytest.approx(result.class_accuracy["7"])

    layout = Layout.FromString(board.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    tags = board.Tags()["scalars"]
    patterns = [chart.multiline.tag[0] for group in layout.category for chart in group.chart]
    assert len(patterns) > 10
    assert [pattern for pattern in patterns if not any(re.match(pattern, tag) for tag in tags)] == []


def test_the_weights_norm_is_that_of_the_trained_weights(tmp_path):
    lowland.train(*tiny("ssl", "erm", "model.name=tests.helpers:plain_net"), out=tmp_path)
    weights = torch.load(tmp_path / "checkpoint.pt")["step"]["model"]["weights"].values()
    expected = torch.cat([each.flatten() for each in weights]).norm().item()
    assert log_of(tmp_path)[-1]["optimizer/weight_norm"] == pytest.approx(expected)


def test_a_roles_domains_are_pooled_and_a_class_with_no_image_has_no_accuracy():
    answers = {"test/a": torch.tensor([[0, 0, 2], [0, 1, 2]]), "test/b": torch.tensor([[0], [1]])}
    assert by_class(answers, 3) == {"class_accuracy/test": [1 / 3, None, 1], "predictions/test": [0.25, 0.5, 0.25]}


def test_odd_names_get_plain_tags_that_differ():
    names = ["a/b", "a_b", "a|b", "猫", "x" * 50, "\udcff\n", "absent"]
    tags = [tag.removeprefix("by_class/x/") for tag in curves("x", [0] * 6 + [None], names)]
    assert tags == ["a_b (0)", "a_b", "a_b (2)", "猫", "x" * 40 + " (4)", "__ (5)"]


def test_many_classes_get_five_curves():
    found = curves("x", [None, *range(1001)], list(map(str, range(1002))))
    assert list(found.values()) == [0, 100, 500, 900, 1000]
