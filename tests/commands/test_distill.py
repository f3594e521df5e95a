import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

import lowland
from lowland.common.step import Step
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import stored_recipe
from lowland.run.stages import finish
from tests.helpers import PLAIN, fail_before, record_calls, same_bits, weights_of
from tests.inputs import COLORS, paint, save

STUDENT = PLAIN, "model.pretrained=false", "data.image_size=8", "batch_size=16", "optimizer.warmup=0", "workers=0"
STUDENT += "optimizer.lr=0.03", "precision=fp32", "steps=40"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    paint(root / "labeled", COLORS, 4, seed=1)
    paint(root / "heap", COLORS, 40, seed=2, flat=True)
    paint(root / "new", COLORS, 10, seed=3)
    return root


@pytest.fixture(scope="module")
def teacher(data, backbone, tmp_path_factory):
    sources = {"labeled": data / "labeled", "unlabeled": data / "heap"}
    return lowland.train("ssl/dinov2", *backbone, **sources, out=tmp_path_factory.mktemp("teacher")).path


def stored(run):
    folder = RunFolder(run)
    return folder.read_data(stored_recipe(folder).settings.data)


def test_a_student_learns_every_class_and_claims_no_accuracy_from_its_teachers_labels(
    teacher, data, cli, refusal, tmp_path, monkeypatch
):
    fitted = record_calls(monkeypatch, finish, "fit_temperature")
    out = cli("distill", teacher, *STUDENT, "--out", tmp_path).out
    assert "not scored" in out
    assert "names its teacher's class for 100.0% of 20 images" in out
    assert RunFolder(tmp_path).read_result().accuracy is None
    assert lowland.evaluate(tmp_path, data / "new", trust_code=True).class_accuracy == dict.fromkeys(COLORS, 1.0)
    assert "has trained on all" in refusal("evaluate", tmp_path, "--trust-code", f"data.test={data / 'labeled'}")
    assert "has none" in refusal("predict", tmp_path, data / "new", "--trust-code", "--accuracy", 0.9)

    # No other temperature brings the saved model nearer to the teacher.
    table, split = stored(tmp_path)
    assert not np.isin(table.origins[table.compared], table.origins[split.pool]).any()
    model, taught = lowland.load(tmp_path, trust_code=True), torch.tensor(table.taught[table.compared]).float()
    logits = model(model.prepare(map(table.name_of, table.compared))).detach()
    losses = [cross_entropy(each * logits, taught, label_smoothing=1 / 22) for each in (0.9, 1, 1.1)]
    assert (len(fitted), min(losses)) == (1, losses[1])


def test_the_loss_is_against_the_teachers_probabilities_and_the_users_own_labels(teacher, cli, tmp_path, monkeypatch):
    passes = record_calls(monkeypatch, Step, "_clean_pass")
    cli("distill", teacher, *STUDENT, "steps=12", "--out", tmp_path)
    table, model = stored(tmp_path).table, lowland.load(teacher)
    for (_, _, batch, *_), _ in passes:
        paths = [table.name_of(row) for row in batch.labeled_rows]
        expected = model(model.prepare(paths)).softmax(1).detach()
        for place, path in enumerate(paths):
            if "/labeled/" in path:
                expected[place] = torch.eye(4)[model.classes.index(path.split("/")[-2])]
        torch.testing.assert_close(batch.labels, expected, atol=2e-3, rtol=0)


def test_only_images_whose_labels_the_teacher_never_saw_are_scored(teacher, data, cli, refusal, tmp_path):
    shutil.copytree(data / "new", tmp_path / "mixed")
    shutil.copytree(
        data / "labeled", tmp_path / "mixed", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*[02468].png")
    )
    printed = cli("distill", teacher, *STUDENT, f"data.test={tmp_path / 'mixed'}", "--out", tmp_path / "run")
    table, split = stored(tmp_path / "run")
    assert "Not scoring 8 images" in printed.err
    assert (len(split.test), any("-1-" in table.name_of(row).split("/")[-1] for row in split.test)) == (40, False)
    assert "test accuracy 100.00%" in printed.out
    cli("predict", tmp_path / "run", data / "new", "--trust-code", "--accuracy", 0.9)
    assert "cannot cut any" in refusal("distill", teacher, "data.test=0.2", "--out", tmp_path / "cut")
    assert "comes from the teacher" in refusal("distill", teacher, "data.labels=8", "--out", tmp_path / "cut")


@pytest.mark.parametrize("method", ["iam", "fixmatch+sft", "sam"])
def test_other_parts_apply(method, teacher, cli, tmp_path):
    assert cli("distill", teacher, *STUDENT, "steps=3", f"method={method}", "--out", tmp_path).out.startswith(method)


def test_it_resumes_without_its_teacher_and_refuses_another(
    teacher, data, backbone, cli, refusal, tmp_path, monkeypatch
):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    command = "distill", own, *STUDENT, "steps=6", "checkpoint_every=2", "--out"
    cli(*command, tmp_path / "whole")
    with monkeypatch.context() as patch:
        fail_before(3, KeyboardInterrupt(), patch)
        cli(*command, tmp_path / "broken", code=1)
    assert "is finished" in cli(*command, tmp_path / "whole").err
    shutil.rmtree(own)
    cli("train", tmp_path / "broken/config.yaml", "--out", tmp_path / "broken")
    assert same_bits(weights_of(tmp_path / "broken"), weights_of(tmp_path / "whole"))
    assert "set by distill" in refusal("train", tmp_path / "whole/config.yaml", "--out", tmp_path / "untaught")

    lowland.train(
        "ssl/dinov2", *backbone, "model.fit_head=probe", labeled=data / "labeled", unlabeled=data / "heap", out=own
    )
    assert "is not what the run" in refusal(*command, tmp_path / "whole")


def test_a_student_on_other_images_is_not_scored_on_its_teachers(teacher, data, cli, refusal, tmp_path):
    keys = f"data.source={data / 'new'}", f"data.unlabeled={data / 'heap'}"
    cli("distill", teacher, *STUDENT, "steps=2", *keys, "--out", tmp_path / "run")
    for path in (data / "labeled").rglob("*.png"):
        save(Image.open(path).resize((96, 96)), tmp_path / "again" / path.parent.name / f"{path.stem}.jpg")
    assert "has trained on all" in refusal(
        "evaluate", tmp_path / "run", "--trust-code", f"data.test={tmp_path / 'again'}"
    )


def test_a_run_with_no_labels_or_for_a_new_domain_teaches_too(data, clip, cli, tmp_path):
    lowland.train(
        "ssl/photos", *clip, "model.second=null", "data.classes=[ant,bee]", labeled=data / "heap", out=tmp_path / "a"
    )
    cli("distill", tmp_path / "a", *STUDENT, "steps=2", "--out", tmp_path / "b")
    lowland.train("domaingen/digits", "steps=2", "method=erm", "data.test_domain=75", out=tmp_path / "c")
    cli("distill", tmp_path / "c", *STUDENT, "steps=2", "--out", tmp_path / "d")
    (theirs, given), (ours, split) = stored(tmp_path / "c"), stored(tmp_path / "d")
    assert list(ours.hashes[split.test]) == list(theirs.hashes[given.test])
    assert ours.domain_names.index("75") not in ours.domains[split.pool]


def test_a_student_sees_images_of_its_teachers_shape(backbone, cli, refusal, tmp_path):
    keys = *backbone, "data.image_size=[8,32]", "data.resize=crop"
    teacher = lowland.train(
        "ssl/dinov2", *keys, labeled=paint(tmp_path / "data", ["red", "green"], 4, 0), out=tmp_path / "a"
    ).path
    small = "model.name=cnn-4", "model.pretrained=false", "steps=1", "batch_size=2", "--out", tmp_path / "b"
    assert "would not see" in refusal("distill", teacher, "data.image_size=16", *small)
    cli("distill", teacher, *small)
    assert lowland.load(tmp_path / "b").backbone.preprocessing.size == (48, 192)


def test_a_handful_of_images_neither_scores_nor_calibrates_a_student(teacher, cli, tmp_path, monkeypatch):
    paint(tmp_path / "few", COLORS, 8, seed=4, flat=True)
    fitted = record_calls(monkeypatch, finish, "fit_temperature")
    out = cli("distill", teacher, *STUDENT, f"data.unlabeled={tmp_path / 'few'}", "--out", tmp_path / "run").out
    assert (fitted, "teacher's class" in out, "The accuracy is unknown" in out) == ([], False, True)
    assert len(stored(tmp_path / "run").split.labeled) == 4 * (4 + 8)
