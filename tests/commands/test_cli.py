import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import lowland
from lowland.commands.cli import main
from lowland.commands.demo import JOBS, verdict
from lowland.commands.recipes import summary_of
from lowland.run.catalog import BUILT_IN_PARTS, bundled
from lowland.run.registry import PARTS
from lowland.utils.messages import progress
from tests.helpers import TINY, tiny
from tests.inputs import write_images


def imports_of(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lowland", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(("command", "printed"), [("--help", "sweep"), ("recipes --parts", "softmatch")])
def test_help_and_the_list_of_recipes_import_nothing_heavy(command, printed):
    out, imported = imports_of(*command.split())
    assert printed in out
    assert "lowland.commands.cli" in imported
    assert not imported & {"torch", "numpy", "pydantic"}


def test_a_cached_frozen_run_imports_only_what_it_uses(backbone, cli, tmp_path):
    keys = "ssl/dinov2", f"data.source={write_images(tmp_path / 'photos', ['cat', 'dog'], 12)}", "data.test=0.2"
    cli("train", *keys, *backbone, "--out", tmp_path / "first")
    out, imported = imports_of("train", *keys, *backbone, "--out", tmp_path / "second")
    assert "accuracy" in out
    assert imported & {"matplotlib", "cv2", "faiss", "albumentations", "datasets"} == set()


def test_the_catalog_says_of_each_part_what_its_class_does():
    assert {name: (entry.kind, summary_of(name)) for name, entry in BUILT_IN_PARTS.items()} == {
        name: (part.kind, part.__doc__) for name, part in PARTS.items()
    }


def test_every_public_name_is_there_and_documented():
    assert all(getattr(lowland, name).__doc__ for name in lowland.__all__)
    assert not hasattr(lowland, "nothing")


def test_recipes_fits_on_a_screen(cli):
    lines = cli("recipes").out.splitlines()
    assert len(lines) < 24
    assert max(len(line.rstrip()) for line in lines) <= 80
    named = {line.split()[0] for line in lines if "/" in line}
    assert {"ssl/photos", "ssl/cifar10-fast"} <= named <= set(bundled())


def test_recipes_lists_all_recipes_or_the_parts_or_prints_one(cli):
    listed = cli("recipes", "--all").out
    assert (
        listed.index("ssl/photos") < listed.index("ssl/images") < listed.index("The papers") < listed.index("ssl/svhn")
    )
    assert set(bundled()) <= set(listed.split())
    assert set(PARTS) <= set(cli("recipes", "--parts").out.split())
    assert "name: wrn-28-2" in cli("recipes", "ssl/cifar10").out


def test_the_same_command_finds_the_same_folder_and_prints_only_the_result(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = cli("train", *tiny("ssl", "erm"))
    again = cli("train", "ssl/digits", *reversed(tiny("ssl", "erm")[1:]))
    assert first.out == again.out
    assert first.out.startswith("erm: test accuracy ")
    assert first.out.count("\n") == 2  # the accuracy, and the recalls
    assert "is finished" in again.err
    assert len(list(Path("runs/ssl-digits").iterdir())) == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stepz=1", "Unknown key"),
        ("steps=few", "whole number"),
        ("data.labels=5000", "only 4,000"),
        ("data.source=no/such/cifar-10", "Did you mean 'cifar10'?"),
        ("data.source=cifar10", "Cannot reach the hub"),
        ("data.source=hf:cifar10", "needs its owner"),
        ("model.name=wrn", "Unknown model"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_folder(override, message, refusal, tmp_path):
    assert message in refusal("train", "ssl/digits", "--out", tmp_path / "run", override)
    assert not (tmp_path / "run").exists()


def test_what_is_seldom_meant_gets_a_warning(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "warning" not in cli("train", *tiny("ssl", "erm"), "--out", tmp_path / "sound").err
    data = f"data.source={write_images(tmp_path / 'pets', ['cat', 'dog'])}", "data.labels=4", "data.test=0.3"
    doubtful = "optimizer.warmup=4", "model.name=cnn-2", "model.freeze_share=0.5"
    for command in (["train"], ["check"], ["sweep", "--dry-run"]):
        printed = cli(*command, *tiny("ssl", "erm", *data, *doubtful)).err
        assert all(words in printed for words in ("outlasts the run", "are untrained", "4 test images, the accuracy"))


@pytest.mark.parametrize(("tail", "warns"), [(1, False), (50, True)])
def test_remixmatch_warns_where_the_unlabeled_images_have_other_class_shares(tail, warns, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uneven = "data.imbalance=1", f"data.unlabeled_imbalance={tail}", "data.unlabeled_largest=100"
    assert ("class shares" in cli("check", *tiny("ssl", "remixmatch", *uneven)).err) == warns


def test_the_demo_puts_the_methods_side_by_side(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("lowland.commands.demo.SEEDS", (0, 1))
    small = {title: (" ".join([keys, *TINY, "steps=2"]), methods) for title, (keys, methods) in JOBS.items()}
    monkeypatch.setattr("lowland.commands.demo.JOBS", small)
    out = " ".join(cli("demo", "--out", tmp_path).out.split())
    first, second = (
        json.loads(path.read_text())["accuracy"] for path in tmp_path.glob("ssl-digits/method=erm/*/result.json")
    )
    assert f"labels alone {50 * (first + second):.1f} ± {50 * abs(first - second):.1f} %" in out
    assert (out.count(" %"), out.count(" noise")) == (7, 5)
    assert len(list(tmp_path.glob("ssl-digits/method=erm/data.strong_labeled=true/*/result.json"))) == 2
    methods = {json.loads(path.read_text())["method"] for path in tmp_path.rglob("result.json")}
    assert methods == {"erm", "fixmatch", "fixmatch+iam", "sam", "sft"}


@pytest.mark.parametrize("gains", [(5, 6, 7), (1, 3, 5), (-5, -6, -7), (0, 0, 1)])
def test_the_demo_calls_a_gain_clear_when_a_t_test_does(gains):
    assert (verdict(np.array(gains))[1] == "more than noise") == (stats.ttest_1samp(gains, 0).pvalue < 0.05)


def test_progress_is_plain_lines_where_there_is_no_terminal(capsys, monkeypatch):
    monkeypatch.setattr("lowland.utils.messages.SECONDS_BETWEEN_LINES", 0)
    with progress("counting", 3, "sheep") as bar:
        bar.advance(), bar.advance()
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("counting  2/3  ")
    assert last.endswith(" sheep/s  1 s left")


def test_output_survives_a_terminal_that_only_knows_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["recipes"]) == 0
    assert b"fixmatch" in sys.stdout.buffer.getvalue()
    print("é")
    assert sys.stdout.buffer.getvalue().endswith(b"\\xe9\n")


def test_a_tilde_that_names_no_user_is_part_of_a_name(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "~photos", ["cat", "dog"])
    cli("train", "ssl/digits", "data.source=~photos", "data.labels=null", "data.test=0.3", "steps=1", "--out", "~run")
    assert cli("predict", "~run", "~photos").out.count("~photos/") == 12
