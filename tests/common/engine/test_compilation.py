import shutil

import pytest
import torch
from torch._dynamo.utils import counters

import lowland
from lowland.common.engine import compilation
from lowland.run.stages.train import trial_step
from tests.helpers import (
    CPU,
    gradients_of,
    make_experiment,
    make_step,
    same_bits,
    snapshot,
    tiny,
    weights_of,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_two_graphs_serve_all_five_passes_and_give_the_plain_gradient_masks_and_statistics():
    def outcome(compiled):
        step, (batch,) = make_step(*tiny("ssl", "fixmatch+sam+iam", f"compile={compiled}"))
        return gradients_of(step, batch).model, snapshot(step.network.model)

    torch.testing.assert_close(outcome(True), outcome(False), atol=1e-5, rtol=1e-4)
    assert counters["stats"]["unique_graphs"] == counters["aot_autograd"]["ok"] == 2


def test_layers_and_other_weights_compile_once_and_give_the_plain_result(monkeypatch):
    def outcome(compiled):
        step, batches = make_step(*tiny("ssl", "bank+drift+teacher+nudge+sam", f"compile={compiled}"), count=3)
        graphs = [step(batch, index) or counters["stats"]["unique_graphs"] for index, batch in enumerate(batches)]
        assert graphs == [graphs[0]] * 3
        return snapshot(step.network.model), step.meter.read()

    compile = torch.compile  # this backend traces as much, but generates no code
    monkeypatch.setattr(
        "torch.compile", lambda function, options, **rest: compile(function, backend="aot_eager", **rest)
    )
    monkeypatch.setattr(compilation, "warn", pytest.fail)
    torch.testing.assert_close(outcome(False), outcome(True), atol=1e-5, rtol=1e-4)
    assert counters["stats"]["unique_graphs"] > 0


def test_a_run_goes_on_with_one_warning_when_compiling_fails(cli, tmp_path, monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("no compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", broken)
    printed = cli("train", *tiny("ssl", "fixmatch+iam", "compile=true"), "--out", tmp_path / "tried")
    assert printed.err.count("Compiling failed") == 1
    lowland.train(*tiny("ssl", "fixmatch+iam"), out=tmp_path / "plain")
    assert same_bits(weights_of(tmp_path / "tried"), weights_of(tmp_path / "plain"))


@pytest.mark.parametrize(("steps", "expected"), [(10, False), (2**20, True)])
def test_auto_compiles_only_a_long_run(steps, expected):
    step, _ = trial_step(make_experiment("ssl/cifar10", "data.source=digits", f"steps={steps}"), CPU)
    assert step.settings.compile is expected


def test_a_run_repays_by_the_mean_size_of_its_layers_outputs(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 1), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(16, 4))
    monkeypatch.setattr(compilation, "VALUES_A_LAYER_TO_REPAY", {"cpu": 1000})
    assert [compilation.worth_compiling(model, (1, 2, 2), images, CPU) for images in (100, 101)] == [False, True]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_a_backward_pass_that_recomputes_activations_keeps_the_dropout_masks():
    def gradient(compiled):
        model = "model.name=tests.common.test_flops:smooth_net"
        step, (batch,) = make_step(*tiny("ssl", "fixmatch+iam", model, f"compile={compiled}"))
        return gradients_of(step, batch).model

    torch.testing.assert_close(gradient(True), gradient(False), atol=1e-5, rtol=1e-4)
