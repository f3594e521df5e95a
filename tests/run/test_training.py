import json
import math
import shutil

import pytest
import torch
import yaml

import lowland
from lowland.common.step import Step
from lowland.run.folder.tracking import confusion_table
from lowland.run.registry import PARTS
from lowland.utils.messages import InputError
from tests.helpers import CHEAP, board_of, fail_before, log_of, same_bits, slow_but, tiny, weights_of
from tests.inputs import domain_folders, write_images

ARGUMENTS = tiny("ssl", "fixmatch+iam", "data.val=0.05")


def files_of(run):
    return {path.name: path.read_bytes() for path in run.iterdir()}


def interrupt(monkeypatch, arguments, out, before_step):
    with monkeypatch.context() as patch:
        fail_before(before_step, RuntimeError("power cut"), patch)
        with pytest.raises(RuntimeError, match="power cut"):
            lowland.train(*arguments, out=out)


@pytest.fixture
def run(tmp_path):
    lowland.train(*ARGUMENTS, out=tmp_path / "run")
    return tmp_path / "run"


def test_the_folder_holds_the_run_and_every_file_has_a_format(run):
    result, split = (json.loads((run / name).read_text()) for name in ("result.json", "split.json"))
    config, checkpoint = (
        yaml.safe_load((run / "config.yaml").read_text()),
        torch.load(run / "checkpoint.pt", weights_only=True),
    )
    assert {stored["format"] for stored in (config, result, split, checkpoint, *log_of(run))} == {4}
    assert [key for key, value in config.items() if value == "auto"] == ["device"]  # it may go on elsewhere
    assert (len(split["labeled"]), len(split["val"]), len(split["test"]), len(split["classes"])) == (20, 200, 1000, 10)
    best = max((line for line in log_of(run) if "accuracy/val" in line), key=lambda line: line["accuracy/val"])
    assert (result["step"], result["accuracy"], result["selection"]) == (
        best["step"],
        best["accuracy/test"],
        "validation",
    )
    assert 0 < result["seconds_per_step"] < result["seconds"]
    assert result["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]


def test_tensorboard_has_the_logs_numbers_the_pictures_and_the_recipe(run):
    board = board_of(run)
    scalars = {tag for tag in board.Tags()["scalars"] if not tag.startswith("by_class/")}
    assert scalars == {
        *(f"loss/{term}" for term in ("labeled", "unlabeled", "iam", "total")),
        *(f"{weights}/{part}" for weights in ("accuracy", "raw_accuracy", "held_out_loss") for part in ("val", "test")),
        *("inconsistency/S", "inconsistency/beta"),
        *("optimizer/learning_rate", "optimizer/gradient_norm", "optimizer/weight_norm", "flops"),
        *(f"pseudo_labels/{name}" for name in ("accepted", "accuracy", "largest_class", "confidence", "threshold")),
        *("time/seconds_per_step", "time/images_per_second", "time/share_waiting_for_data"),
    }
    for tag in scalars:
        logged = {line["step"]: line[tag] for line in log_of(run, timings=True) if tag in line}
        assert {event.step: event.value for event in board.Scalars(tag)} == pytest.approx(logged)
    assert {"pseudo_labels/classes", "pseudo_labels/guesses"} < set(board.Tags()["histograms"])
    assert set(board.Tags()["images"]) == {"views/labeled", "views/weak", "views/strong"}
    (table,) = board.Tensors("confusion/test/text_summary")
    counts = [line.split(" | ")[1:] for line in table.tensor_proto.string_val[0].decode().splitlines()[2:]]
    assert [sum(int(cell.strip(" |")) for cell in row) for row in counts] == [100] * 10
    assert b"fixmatch.threshold" in b"".join(board.PluginTagToContent("hparams").values())


def test_the_stored_config_repeats_the_run(run, tmp_path):
    lowland.train(run / "config.yaml", out=tmp_path / "again")
    assert same_bits(weights_of(run), weights_of(tmp_path / "again"))


def test_a_finished_run_gives_its_result_and_another_recipe_is_refused(run):
    before = files_of(run)
    assert lowland.train(*ARGUMENTS, "method=iam+fixmatch", "precision=auto", out=run).step in (2, 4)
    with pytest.raises(InputError, match=r"seed is 0, not 1; iam\.rho is 0\.1, not 0\.2"):
        lowland.train(*ARGUMENTS, "seed=1", "iam.rho=0.2", out=run)
    assert files_of(run) == before


def test_somebody_elses_folder_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds no run"):
        lowland.train(*ARGUMENTS, out=tmp_path)
    assert files_of(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.parametrize("before_step", [1, 5])
@pytest.mark.parametrize(
    ("task", "overrides"), [("ssl", []), ("ssl", ["precision=fp16"]), ("ssl", CHEAP), ("domaingen", [])], ids=str
)
def test_a_resumed_run_ends_on_the_same_bits_and_log(task, overrides, before_step, tmp_path, monkeypatch):
    arguments = tiny(task, "fixmatch+iam+sft", "steps=7", "log_every=2", "evaluate_every=4", *overrides)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    lowland.train(*arguments, out=whole)
    interrupt(monkeypatch, (*arguments, "checkpoint_every=3"), broken, before_step)
    lowland.train(*arguments, "workers=1", out=broken)
    assert same_bits(weights_of(whole), weights_of(broken))
    assert log_of(whole) == log_of(broken)
    assert [event.step for event in board_of(broken).Scalars("loss/total")] == [2, 4, 6, 7]
    assert len(board_of(broken).Images("views/weak")) == 1


# The tests of replay resume each part's step. Here, those that are not slow have state outside it.
@pytest.mark.parametrize("part", slow_but(PARTS, "swad", "sma", "wiseft", "sft", "ivon", "dann", "flexmatch", "simclr"))
def test_each_part_resumes_exactly(part, tmp_path, monkeypatch):
    source = write_images(tmp_path / "data", domain_folders(), count=10)
    data = f"data.source={source}", "data.test_domain=sketch", "data.labels=8", "data.val=0.2"
    arguments = tiny("domaingen", part, *data, "steps=6", "log_every=2", "checkpoint_every=3")
    lowland.train(*arguments, out=tmp_path / "whole")
    interrupt(monkeypatch, arguments, tmp_path / "broken", before_step=4)
    lowland.train(*arguments, out=tmp_path / "broken")
    assert log_of(tmp_path / "whole") == log_of(tmp_path / "broken")
    last = [torch.load(tmp_path / run / "checkpoint.pt")["step"]["model"]["weights"] for run in ("whole", "broken")]
    assert same_bits(*last)
    assert same_bits(weights_of(tmp_path / "whole"), weights_of(tmp_path / "broken"))


def test_data_may_move_between_resumes_but_not_change(tmp_path, monkeypatch):
    def on(name):
        return tiny("ssl", "erm", f"data.source={tmp_path / name}", "data.labels=4", "data.test=0.3")

    write_images(tmp_path / "first", ["cat", "dog"]), write_images(tmp_path / "changed", ["cat", "dog"], seed=1)
    interrupt(monkeypatch, on("first"), tmp_path / "run", before_step=3)
    shutil.move(tmp_path / "first", tmp_path / "moved")
    for _ in ("unfinished", "finished"):
        with pytest.raises(InputError, match="12 images added, 12 images gone"):
            lowland.train(*on("changed"), out=tmp_path / "run")
        assert lowland.train(*on("moved"), out=tmp_path / "run").step == 4
    write_images(tmp_path / "moved", ["eel"])
    with pytest.raises(InputError, match="added"):
        lowland.train(*on("moved"), out=tmp_path / "run")
    shutil.rmtree(tmp_path / "moved")
    with pytest.raises(InputError, match=r"There is no folder.*config\.yaml"):
        lowland.train(*on("moved"), out=tmp_path / "run")
    assert lowland.train(tmp_path / "run/config.yaml", out=tmp_path / "run").step == 4


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(cli, tmp_path, monkeypatch):
    call = Step.__call__

    def spoiled(step, batch, index):
        call(step, batch._replace(labeled=[batch.labeled[0] * (math.nan if index == 2 else 1)]), index)

    monkeypatch.setattr(Step, "__call__", spoiled)
    printed = cli("train", *ARGUMENTS, "log_every=100", "evaluate_every=100", "--out", tmp_path, code=1)
    assert "stopped being finite by step 4" in printed.err
    checkpoint = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert checkpoint["done"] == 2
    assert all(tensor.isfinite().all() for tensor in checkpoint["step"]["model"]["weights"].values())
    assert not (tmp_path / "result.json").exists()


def test_training_leaves_the_callers_random_state_alone(tmp_path):
    before = torch.get_rng_state()
    lowland.train(*ARGUMENTS, out=tmp_path)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.slow
def test_unlabeled_digits_help(tmp_path):
    shorter = ("ssl/digits", "steps=250", "data.image_size=16", "data.val=0.2", "evaluate_every=250", "precision=fp32")
    alone, helped = (lowland.train(*shorter, f"method={m}", out=tmp_path / m) for m in ("erm", "fixmatch+iam"))
    assert helped.val_accuracy > alone.val_accuracy + 0.03 > 0.6


def test_a_domain_that_is_named_like_a_number_is_held_out_as_it_was_typed(tmp_path):
    images = write_images(tmp_path / "images", domain_folders(["2024.1", "2024.10", "2024.9"]))
    keys = f"data.source={images}", "data.labels=4", "data.test_domain=2024.10"
    result = lowland.train(*tiny("domaingen", "erm", *keys), out=tmp_path / "run")
    assert "accuracy/test/2024.10" in result.history[-1]


def test_a_confusion_table_keeps_names_as_text_and_lists_the_mistakes_of_many_classes():
    from tensorboard.plugin_util import markdown_to_safe_html

    answers = torch.tensor([[0, 0, 1], [1, 1, 1]])
    page = markdown_to_safe_html(confusion_table(answers, ["a|b", "![x](y)"]))
    assert (page.count("<td>"), "<img" in page) == (6, False)
    assert confusion_table(answers, list(map(str, range(40)))).splitlines()[2:] == ["| 0 | 1 | 2 |"]
