"""The arithmetic of training, against counts by hand."""

import json
import shutil

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

import lowland
from lowland.common.flops import Counting
from lowland.common.objective import AuxiliaryLoss, Goal
from lowland.utils.randomness import seeded
from tests.helpers import PLAIN, fail_before, log_of, make_step, same_bits, snapshot, tiny
from tests.recorder import use_recorder

# Of plain_net, for 4 gray images of 8 by 8. The images themselves get no gradient.
CONVOLUTION, LINEAR = 2 * 4 * (4 * 8 * 8 * 9), 2 * 4 * (64 * 10)
FORWARD, GRADIENT = CONVOLUTION + LINEAR, 2 * CONVOLUTION + 3 * LINEAR


def counted(work):
    with Counting() as counting:
        work()
    return counting.flops


def looksam(*overrides):
    return tiny("ssl", "looksam", PLAIN, "steps=10", "log_every=5", "evaluate_every=null", *overrides)


@pytest.mark.parametrize("graph", ["false", "true"])
def test_each_phase_counts_as_often_as_it_occurs_across_a_resume(graph, cli, tmp_path, monkeypatch):
    use_recorder(monkeypatch)
    arguments = looksam(f"cuda_graph={graph}")
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        cli("train", *arguments, "--out", tmp_path, code=1)
    result = lowland.train(*arguments, out=tmp_path)
    # Steps 0, 3, 6 and 9 take a second gradient.
    assert [line["flops"] for line in log_of(tmp_path)] == [7 * GRADIENT, 14 * GRADIENT]
    assert result.flops == json.loads((tmp_path / "result.json").read_text())["flops"] == 14 * GRADIENT
    (cell,) = json.loads(cli("report", tmp_path, "--metric", "pflops", "--format", "json").out)
    assert cell["mean"] == 14 * GRADIENT / 1e15


def test_a_run_that_began_without_a_count_has_none(cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        cli("train", *looksam(), "--out", tmp_path, code=1)
    state = torch.load(tmp_path / "checkpoint.pt")
    del state["flops"], state["collapse"]
    torch.save(state, tmp_path / "checkpoint.pt")
    assert lowland.train(*looksam(), out=tmp_path).flops is None
    assert "n/a" in cli("report", tmp_path, "--metric", "pflops").out


class Late(AuxiliaryLoss):
    """Takes one more forward pass from step 4 on, and has no phase that says so."""

    def goal(self, batch, clean, context):
        if context.step >= 4:
            context.forward(batch.labeled).constant  # noqa: B018
        return Goal(batch.labeled, lambda logits: {"late": 0 * logits.sum()})


def test_a_part_that_is_not_static_is_counted_again(tmp_path, monkeypatch):
    monkeypatch.setattr("lowland.common.flops.RECOUNT_EVERY", 4)
    arguments = tiny("ssl", "late", PLAIN, f"parts.late={__name__}:Late", "steps=7")
    assert lowland.train(*arguments, out=tmp_path).flops == 7 * GRADIENT + 3 * FORWARD


def smooth_net(num_classes, in_chans):
    """FlopCounterMode would take the gradient of its activation in other bits."""
    layers = nn.Conv2d(in_chans, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten(), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(144, num_classes))


def stepped(flops, *overrides):
    step, batches = make_step(*tiny("ssl", "fixmatch+sam", f"model.name={__name__}:smooth_net", *overrides), count=3)
    step.flops = flops
    for index, batch in enumerate(batches):
        step(batch, index)
        step.add_flops()
    return step.flops, snapshot(step.network.model)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_counting_changes_no_bit(precision):
    assert same_bits(*(stepped(flops, f"precision={precision}")[1] for flops in (0, None)))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_compiled_code_is_counted_as_it_runs_and_is_compiled_no_more_often():
    def compiled(flops):
        counters.clear()
        return *stepped(flops, "compile=true"), counters["stats"]["unique_graphs"]

    (flops, weights, graphs), (_, uncounted, usual) = compiled(0), compiled(None)
    assert same_bits(weights, uncounted)
    assert graphs == usual > 0
    assert flops == stepped(0)[0]


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(("kind", "places"), [(nn.Conv2d, 3 * 3), (nn.ConvTranspose2d, 5 * 5)])
def test_each_gradient_of_a_convolution_costs_a_forward_pass(kind, places, groups):
    layer, images = kind(4, 8, 3, groups=groups), torch.ones(2, 4, 5, 5, requires_grad=True)
    assert counted(lambda: layer(images).sum().backward()) == 3 * 2 * (2 * places * 8 * (4 // groups) * 9)


def test_fused_attention_counts_two_products_forward_and_five_backward():
    tokens = torch.ones(2, 3, 5, 8, requires_grad=True)
    flops = counted(lambda: scaled_dot_product_attention(tokens, tokens, tokens).sum().backward())
    assert flops == 7 * 2 * (2 * 3 * 5 * 5 * 8)


@torch.no_grad()
def test_the_fused_layers_of_evaluation_mode_count_as_the_plain_ones():
    with seeded(0):
        layer, tokens = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True), torch.randn(3, 5, 8)
    for work in (lambda: layer(tokens), lambda: layer.self_attn(tokens, tokens, tokens)):
        assert len({layer.train(mode) and counted(work) for mode in (True, False)}) == 1


def test_products_count_as_in_torchs_counter_also_in_place_and_with_a_vector():
    left, right = torch.ones(3, 4), torch.ones(4, 5)
    with FlopCounterMode(display=False) as theirs:
        product = left @ right
    assert counted(lambda: left @ right) == counted(lambda: product.addmm_(left, right)) == theirs.get_total_flops()
    assert counted(lambda: product[None].baddbmm_(left[None], right[None])) == 2 * 3 * 4 * 5
    assert counted(lambda: left @ right[:, 0]) == 2 * 3 * 4
