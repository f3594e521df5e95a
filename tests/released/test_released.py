"""What users stored with a release still opens, whole. `scripts/released.py` writes a release's archive."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import lowland
from lowland.commands.label.labels import Labels
from lowland.common.step import Step
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import load_recipe, read_keys, stored_recipe
from lowland.utils.yaml_text import flatten
from scripts.released import STORED_AT
from tests.helpers import log_of, rows_of, tiny
from tests.inputs import save, scene, write_images

HERE = Path(__file__).parent
ARCHIVED = {
    "b120537": "fixmatch ivon sft",
    "c981911": "fixmatch ivon sft module own-part fitted frozen lora manifest soup",
    "66c4b97": "fixmatch sft lora wrn photos student soup",
}
FINISHED = [(commit, name) for commit, names in ARCHIVED.items() for name in names.split()]
STOPPED = [(commit, name) for commit, name in FINISHED if name not in ("fitted", "photos", "soup")]


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    """Unpacks an archive into the working directory, and points its runs at their data there."""

    def unpack(name, folder="."):
        (tmp_path / folder).mkdir(exist_ok=True)
        subprocess.run(["tar", "-xf", HERE / f"{name}.tar.xz", "-C", tmp_path / folder], check=True)
        for path in (*tmp_path.rglob("config.yaml"), *tmp_path.rglob("plan.json")):
            path.write_text(path.read_text().replace(str(STORED_AT), str(tmp_path)))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield unpack
    sys.modules.pop("my_parts", None)


def stored(path):
    return json.loads(Path(path).read_text())


def assert_predicts_as_before(printed, path):
    before = {row["path"]: row for row in rows_of(Path(path).read_text())}
    now = {row["path"]: row for row in rows_of(printed)}
    assert before
    for name, row in before.items():
        assert now[name]["label"] == row["label"]
        assert float(now[name]["confidence"]) == pytest.approx(float(row["confidence"]), abs=1e-4)


def assert_goes_on_with_all_its_state(folder, arguments, monkeypatch, capsys):
    def numbers(state):
        return Counter(
            round(leaf.double().abs().sum().item(), 5) for leaf in tree_leaves(state) if torch.is_tensor(leaf)
        )

    loaded, load = [], Step.load_state_dict

    def recording(step, state):
        load(step, state)
        loaded.append(numbers(step.state_dict()))

    before, first_lines = numbers(torch.load(folder / "checkpoint.pt")["step"]), log_of(folder)
    monkeypatch.setattr(Step, "load_state_dict", recording)
    lowland.train(*arguments, out=folder)
    assert "Resuming at step 13" in capsys.readouterr().err
    assert before - loaded[0] == Counter()
    assert log_of(folder)[: len(first_lines)] == first_lines
    finished = folder.with_name("finished")
    assert [line["step"] for line in log_of(folder)] == [line["step"] for line in log_of(finished)]
    for role in ("labeled", "unlabeled", "val", "test"):
        assert stored(folder / "split.json")[role] == stored(finished / "split.json")[role]


@pytest.mark.parametrize(("commit", "name"), FINISHED)
def test_a_finished_run_predicts_and_is_evaluated_and_reported_as_it_was(commit, name, unpacked, cli):
    unpacked(commit)
    run = Path("runs", name, "finished")
    result = stored(run / "result.json")
    shown = "scans/1.png" if name == "manifest" else "rest"
    assert_predicts_as_before(cli("predict", run, shown).out, run.with_name("predictions.csv"))
    accuracy = result["accuracy"] or result.get("cross_validation", {}).get("accuracy") or result["val_accuracy"]
    said = cli("evaluate", run, "--trust-code").out.splitlines()[0]
    assert f"accuracy {accuracy:.2%}" in said or f" {accuracy:.1%} (95% interval" in said
    metric = "val_accuracy" if name == "lora" else "accuracy"
    assert json.loads(cli("report", run, "--format", "json", "--metric", metric).out)[0]["mean"] == accuracy
    assert lowland.train(run / "config.yaml", out=run).step == result["step"]


@pytest.mark.parametrize(("commit", "name"), [("b120537", "sft"), ("c981911", "lora")])
def test_a_finished_run_is_exported(commit, name, unpacked, cli):
    import onnxruntime

    unpacked(commit)
    run = Path("runs", name, "finished")
    cli("export", run, "--format", "onnx", "--out", "model.onnx")
    model = lowland.load(run)
    images = model.prepare(sorted(Path("rest").iterdir()))
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("commit", "name"), STOPPED)
def test_the_same_command_goes_on_from_a_stopped_run(commit, name, unpacked, monkeypatch, capsys):
    unpacked(commit)
    folder = Path("runs", name, "stopped")
    by_config = name in ("student", "wrn")  # one has no command of `train`, and the other's recipe has changed
    arguments = [folder / "config.yaml"] if by_config else stored("commands.json")[name].split()
    if name == "sft" and commit != "66c4b97":  # their old defaults
        arguments += ["swad.constant_rate=false", "swad.every=null", "sft.alpha=10"]
    if name == "fixmatch":
        arguments += ["iam.beta=1"]
    if name == "frozen":
        arguments += ["model.fit_head=propagate"]
    assert_goes_on_with_all_its_state(folder, arguments, monkeypatch, capsys)


@pytest.mark.parametrize("commit", ARCHIVED)
def test_a_sweep_is_reported_and_finished(commit, unpacked, cli):
    unpacked(commit)
    cells = json.loads(cli("report", "sweep", "--format", "json").out)
    assert [{key: cell[key] for key in cell.keys() - {"p_value"}} for cell in cells] == stored("report.json")
    printed = cli("sweep", *stored("commands.json")["sweep"].split(), "--seeds", 2, "--out", "sweep")
    assert "3 finished, 1 to go" in printed.err
    cells = json.loads(cli("report", "sweep", "--format", "json").out)
    assert [(cell["runs"], cell["complete"]) for cell in cells] == [(2, True), (2, True)]


def test_the_labeling_page_goes_on_with_its_manifest(unpacked, tmp_path):
    unpacked("66c4b97")
    labels = Labels(tmp_path / "labels.csv", [])
    assert labels.counts() == {"lit": 14, "dim": 14, "dark": 0, "other": 0}
    assert labels.state.decisions[str(tmp_path / "rest/28.png")] == ("", "by the model")


@pytest.mark.parametrize("number", range(10))
def test_each_kind_of_state_of_the_first_release_opens(number, unpacked, monkeypatch, capsys):
    unpacked("b120537-parts")
    (folder,) = Path().glob(f"{number:02}-*")
    before = load_file(folder / "predictions.safetensors")
    logits = lowland.load(folder / "finished")(before["images"])
    torch.testing.assert_close(logits, before["logits"], rtol=1e-4, atol=1e-5)
    assert_goes_on_with_all_its_state(folder / "stopped", [folder / "stopped/config.yaml"], monkeypatch, capsys)


@pytest.mark.parametrize("source", ["table.csv", "12-bit", "photos"])
def test_a_run_of_the_first_release_keeps_the_images_that_it_read(source, unpacked, cli, monkeypatch, capsys):
    """Today's readers would take other files, labels or pixels from each of these sources."""
    unpacked("b120537-own-data", "runs")
    folder, moved = Path("runs/runs", source), f"data.source=runs/{source}"
    accuracy = stored(folder / "finished/result.json")["accuracy"]
    assert cli("evaluate", folder / "finished", moved).out.startswith(f"test accuracy {accuracy:.2%}")
    shown = "runs/12-bit" if source == "12-bit" else "runs/photos"
    assert_predicts_as_before(cli("predict", folder / "finished", shown).out, folder / "predictions.csv")
    assert_goes_on_with_all_its_state(folder / "stopped", [folder / "stopped/config.yaml", moved], monkeypatch, capsys)


@pytest.mark.parametrize(("commit", "name"), STOPPED)
def test_no_key_of_a_stored_recipe_is_left_to_todays_default(commit, name, unpacked):
    unpacked(commit)
    folder = RunFolder(Path("runs", name, "stopped"))
    recipe = stored_recipe(folder)
    assert flatten(recipe.sections()).keys() <= flatten(read_keys(folder.config)).keys()


def test_a_read_only_run_opens_and_is_left_as_it_is(unpacked, cli, monkeypatch):
    def read_only(*_):
        raise PermissionError

    unpacked("c981911")
    run = Path("runs/manifest/finished")
    before = {path: path.read_bytes() for path in run.iterdir()}
    monkeypatch.setattr("lowland.run.folder.stored_table.replacing", read_only)
    assert f"{stored(run / 'result.json')['accuracy']:.2%}" in cli("evaluate", run).out
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_once_an_old_run_has_its_table_files_may_be_added_to_its_source(unpacked, cli, refusal):
    unpacked("c981911")
    before = cli("evaluate", "runs/fitted/finished").out
    write_images(Path("photos"), ["dim"])
    assert cli("evaluate", "runs/fitted/finished").out == before
    assert "that run has no table of its images" in refusal("evaluate", "runs/frozen/finished")


def test_an_old_run_still_says_which_images_it_trained_on(unpacked, refusal):
    unpacked("c981911")
    assert "has trained on all these images" in refusal("evaluate", "runs/fitted/finished", "data.test=photos")


def test_a_new_run_from_an_old_recipe_reads_by_todays_rules(unpacked):
    unpacked("b120537-own-data", "runs")
    old = Path("runs/runs/photos/finished")
    new = lowland.train(old / "config.yaml", "data.source=runs/photos", out="new").path
    assert [
        len(split["unlabeled"] + split["test"]) for split in (stored(run / "split.json") for run in (old, new))
    ] == [18, 24]


def test_retired_keys_in_a_users_recipe_do_nothing_and_say_so_and_a_command_refuses_them(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("base: ssl/digits\ncalibrate: true\ndata: {rules: 2}")
    assert load_recipe(str(tmp_path / "mine.yaml")) == load_recipe("ssl/digits")
    assert capsys.readouterr().err.count("no longer does anything") == 2
    with pytest.raises(ValueError, match="Unknown key 'calibrate'"):
        load_recipe("ssl/digits", "calibrate=false")


def test_an_old_run_whose_copies_crossed_its_split_is_not_pooled_with_a_new_one(cli, tmp_path):
    for number in range(24):
        save(scene(number // 2, 24 + number % 2), tmp_path / f"photos/{number // 12}/{number}.png")
    keys = tiny("ssl", "erm", f"data.source={tmp_path / 'photos'}", "data.labels=null", "data.test=0.3")
    cli("sweep", *keys, "--seeds", 2, "--out", tmp_path / "runs")
    old = next((tmp_path / "runs").rglob("split.json"))
    old.write_text(json.dumps({key: value for key, value in stored(old).items() if key != "origins_kept_apart"}))
    assert [cell["runs"] for cell in json.loads(cli("report", tmp_path / "runs", "--format", "json").out)] == [1, 1]


def test_runs_of_two_passes_are_warned_of_and_never_pooled_with_new_ones(unpacked, cli):
    unpacked("66c4b97")
    old = Path("runs/fixmatch/finished")
    assert "began with two passes" in cli("train", old / "config.yaml", "--out", old).err
    assert "two passes" not in cli("train", old / "config.yaml", "seed=1", "--out", "new").err
    cells = json.loads(cli("report", old, "new", "--format", "json").out)
    assert sorted(cell["settings"]["passes"] for cell in cells) == ["as published", "two"]
