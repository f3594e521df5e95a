"""Where a library does other than one would think."""

import errno
import threading
import time
from itertools import count
from types import SimpleNamespace

import pytest
import timm
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn

import lowland
from lowland.curvature.landscape import Landscape
from lowland.curvature.operators import Curvature
from lowland.utils.randomness import seeded
from tests.helpers import fail_before, make_step, tiny
from tests.inputs import write_images


@pytest.mark.parametrize(("old", "new"), [("xception", "legacy_xception"), ("ssl_resnet18", "resnet18.fb_ssl")])
def test_a_name_that_timm_has_retired_gets_its_successor(old, new, refusal):
    assert f"Set model.name={new}" in refusal("train", "ssl/digits", f"model.name={old}")


def test_a_model_reloads_with_what_timm_gives_it_only_when_pretrained(monkeypatch, tmp_path):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)
    keys = "model={name: fbnetc_100, pretrained: true}", "steps=1", "ema=null", "data.test=null"
    source = write_images(tmp_path / "data", ["cat", "dog"])
    model = lowland.load(
        lowland.train(*tiny("ssl", "erm", *keys, f"data.source={source}", "data.labels=4"), out=tmp_path / "run").path
    )
    assert {layer.eps for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)} == {1e-3}


def test_a_transform_that_albumentations_only_advises_against_works(refusal):
    make_step(*tiny("ssl", "erm", "data.augment=[ShiftScaleRotate]"))
    assert "limits" in refusal("train", *tiny("ssl", "erm", "data.augment=[{ShiftScaleRotate: {limits: 3}}]"))


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Mish])
def test_the_hessian_of_an_activation_without_forward_mode(activation):
    with seeded(0):
        model = nn.Sequential(nn.Linear(3, 4), activation(), nn.Linear(4, 2)).double()
        landscape = Landscape(model, torch.randn(5, 3).double(), torch.arange(5) % 2)
        vector = torch.randn(landscape.network.size).double()
    up, down = (
        landscape.forward.ascent_grad(lambda logits: landscape.loss(logits, landscape.labels), h * vector)
        for h in (1e-5, -1e-5)
    )
    torch.testing.assert_close(Curvature(landscape, "hessian") @ vector, (up - down) / 2e-5, atol=1e-6, rtol=0)


@pytest.mark.parametrize("left_open", [True, False])
def test_tensorboard_shows_each_step_once(left_open, monkeypatch, tmp_path):
    arguments = tiny("ssl", "erm", "steps=6", "checkpoint_every=3")
    with monkeypatch.context() as patch:
        ahead = -10 if left_open else 1e6  # the first host's clock
        patch.setattr(event_file_writer, "time", SimpleNamespace(time=lambda: time.time() + ahead))
        fail_before(5, KeyboardInterrupt(), patch)
        with pytest.raises(KeyboardInterrupt):
            lowland.train(*arguments, out=tmp_path)
    board = EventAccumulator(str(tmp_path))
    if left_open:
        board.Reload()
    lowland.train(*arguments, out=tmp_path)
    assert [event.step for event in board.Reload().Tensors("loss/total")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("room", [0, 1, 20])
def test_a_disk_that_fills_under_tensorboards_thread_gives_one_message(room, cli, monkeypatch, tmp_path):
    write, writes, tracebacks, threads = RecordWriter.write, count(), [], set()

    def filling(self, data):
        threads.add(threading.current_thread())
        if next(writes) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, data)

    monkeypatch.setattr(RecordWriter, "write", filling)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)  # so that pytest gets its own back
    monkeypatch.setattr(threading, "__excepthook__", tracebacks.append)
    assert cli("train", *tiny("ssl", "erm", "steps=6"), "--out", tmp_path, code=1).err.count("No space left") == 1
    for thread in threads:
        thread.join(10)
    assert not tracebacks
