import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import lowland
from lowland.models.int8 import Int8Linear
from lowland.utils import hardware
from tests.helpers import CPU, record_calls, rows_of
from tests.inputs import paint

pytestmark = pytest.mark.skipif(hardware.native_precision("int8", CPU) != "int8", reason="needs an x86 CPU")


def error_of(layer, tokens):
    with torch.no_grad():
        return ((Int8Linear(layer)(tokens) - layer(tokens)).norm(dim=-1) / layer(tokens).norm(dim=-1)).max().item()


@pytest.mark.parametrize("bias", [True, False])
def test_a_huge_channel_or_token_costs_the_others_little(bias):
    torch.manual_seed(0)
    layer, tokens = nn.Linear(256, 64, bias), torch.randn(3, 20, 256)
    layer.weight.data[:, 5] = 0
    tokens[..., 5], tokens[0, 0] = 60, 1000 * tokens[0, 0]
    assert error_of(layer, tokens) < 0.1  # without the rotation, it is over 0.13


def test_a_token_does_not_depend_on_its_batch_and_zeros_give_the_bias():
    torch.manual_seed(0)
    layer, tokens = Int8Linear(nn.Linear(64, 8)), torch.randn(5, 7, 64) * torch.arange(5)[:, None, None]
    torch.testing.assert_close(layer(tokens), torch.cat([layer(each) for each in tokens.split(1)]))
    torch.testing.assert_close(layer(tokens)[0, 0], layer.bias)


def test_no_sum_overflows_on_a_processor_without_vnni():
    program = "import torch; from tests.models.test_int8 import error_of; torch.cpu.get_capabilities = dict\n"
    program += "assert error_of(torch.nn.Linear(256, 64), torch.randn(50, 256)) < 0.03"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


def test_a_cpu_without_amx_embeds_a_frozen_vit_in_int8_and_trains_its_head(backbone, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_amx", lambda: False)
    photos, calls = (
        paint(tmp_path / "photos", ["red", "green"], 6, seed=0),
        record_calls(monkeypatch, Int8Linear, "forward"),
    )
    keys = "ssl/dinov2", *backbone, f"data.source={photos}", "steps=2", "batch_size=4"
    exact = lowland.load(lowland.train(*keys, out=tmp_path / "fp32").path)
    assert not calls
    model = lowland.load(lowland.train(*keys, "precision=auto", out=tmp_path / "int8").path)
    assert (model.backbone.precision, bool(calls)) == ("int8", True)
    assert 0.99 < torch.cosine_similarity(model.features(photos), exact.features(photos)).min() < 1
    assert all(row["label"] in row["path"] for row in rows_of(cli("predict", tmp_path / "int8", photos).out))


def test_int8_is_only_for_what_it_suits(backbone, refusal, tmp_path):
    keys = (
        "ssl/dinov2",
        f"data.source={paint(tmp_path / 'photos', ['red', 'green'], 3, seed=0)}",
        *backbone,
        "precision=int8",
    )
    assert "No gradient" in refusal("train", *keys, "model.frozen=false", "--out", tmp_path / "a")
    run = lowland.train(*keys, "model.name=cnn-4", "model.pretrained=false", out=tmp_path / "b").path
    assert lowland.load(run).backbone.precision == "fp32"
