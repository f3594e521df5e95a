"""Paired tests, each seed's run, curves, a whole LaTeX document, and runs on one's own photos."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from scipy.stats import ttest_rel

import lowland
from lowland.commands.report import tables_of
from lowland.commands.report.curves import _curve_of
from lowland.commands.report.tables import Cell
from tests.commands.report.test_report import write_log
from tests.helpers import tiny
from tests.inputs import paint

SCORES = {"ERM": [0.5, 0.6, 0.7], "SAM": [0.55, 0.66, 0.74], "IRM": [0.6, 0.5, 0.72], "SFT": [0.7, 0.801, 0.9]}


@pytest.fixture
def logs(tmp_path):
    (root := tmp_path / "logs").mkdir()
    for method, scores in SCORES.items():
        for trial, score in enumerate(scores):
            for domain in range(4):
                write_log(root, [domain], [(0.1, score / 2, 0), (0.9, score, 0)], method, trial, draw=trial % 2)
                write_log(root, [domain], [(0.1, 0.1, 0), (0.5, 0.99, 0)], method, trial, draw=1 - trial % 2)
    return root


def test_the_marks_are_those_of_a_paired_t_test(cli, logs):
    cells = json.loads(cli("report", logs, "--format", "json").out)
    found = {each["method"]: each["p_value"] for each in cells if each["domain"] == "mean" and each["baseline"]}
    assert found == {name: pytest.approx(ttest_rel(SCORES[name], SCORES["ERM"]).pvalue) for name in found}
    lines = {line.split()[0]: line for line in cli("report", logs).out.splitlines() if line}
    assert [[mark for mark in "†‡" if mark in lines[name]] for name in SCORES] == [[], ["†"], [], ["‡"]]
    assert "paired" in lines["†"]


def test_seeds_on_the_same_images_prove_nothing_and_folds_less_than_seeds():
    better, worse = dict(enumerate([0.9, 0.91, 0.92])), dict.fromkeys(range(3), 0.8)
    by_seed, by_fold, again = (
        Cell(better, True, folds, images).minus(Cell(worse, True, folds, images)).p_value
        for folds, images in ((1, 0), (3, 50), (1, 50))
    )
    assert (by_fold > 2 * by_seed, again) == (True, None)


def test_each_seeds_figure_and_winning_draw(cli, logs):
    runs = json.loads(cli("report", logs, "--runs", "--format", "json").out)
    found = [
        (run["seed"], run["value"], run["drawn"]) for run in runs if (run["method"], run["column"]) == ("SAM", "photo")
    ]
    assert found == [(0, 0.55, {"lr": 0}), (1, 0.66, {"lr": 1}), (2, 0.74, {"lr": 0})]
    assert "SAM photo 1 66.0 1 lr=1" in " ".join(cli("report", logs, "--runs").out.split())


def test_the_curves_are_of_the_selected_runs(logs, refusal, tmp_path):
    (table,) = tables_of([logs])
    steps, scores = _curve_of(table.rows[0].cells["accuracy"]["photo"], table, by_arithmetic=False)
    assert (steps, scores.tolist()) == ([0, 300], [[25, 50], [30, 60], [35, 70]])
    assert "arithmetic" in refusal("report", logs, "--metric", "accuracy,pflops", "--curves", tmp_path / "a.pdf")
    assert "ends in" in refusal("report", logs, "--curves", tmp_path / "a.txt")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_document_compiles_and_fits_its_pages(cli, logs, tmp_path):
    options = "--format", "latex-document", "--runs", "--published", "--curves", tmp_path / "my_curves.pdf"
    (tmp_path / "paper.tex").write_text(cli("report", logs, *options).out)
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Overfull" in done.stdout, "too large" in done.stdout) == (0, False, False)


def test_a_file_of_indices_for_each_seed_makes_one_row_with_a_difference_in_each_column(cli, tmp_path):
    for count in (100, 200):
        for seed in range(2):
            np.save(tmp_path / f"{count}_{seed}.npy", np.random.default_rng(seed).choice(4000, count, replace=False))
    files = f"data.labels={tmp_path}/100_{{seed}}.npy,{tmp_path}/200_{{seed}}.npy"
    cli("sweep", *tiny("ssl", "erm,sam"), files, "--seeds", 2, "--out", tmp_path / "runs")
    labeled = {str(json.loads(path.read_text())["labeled"]) for path in tmp_path.rglob("split.json")}
    assert len(labeled) == 4
    lines = cli("report", tmp_path / "runs", "--columns", "data.labels", "--baseline", "sam").out.splitlines()
    assert " ".join(lines[2].split()) == "method 100 vs sam 200 vs sam seeds"
    assert [(line.split()[0], line.split()[-1]) for line in lines[4:6]] == [("sam", "2"), ("erm", "2")]


def test_runs_on_own_photos_have_their_folders_names_and_meet_on_shared_images(backbone, cli, tmp_path):
    photos = paint(tmp_path / "photos", ["red", "green"], 8, seed=0)
    lowland.train("ssl/dinov2", f"data.source={photos}", *backbone, out=tmp_path / "runs/first")
    paint(tmp_path / "more", ["red", "green"], 5, seed=1)
    for file in (tmp_path / "more").rglob("*.png"):
        file.rename(photos / file.parent.name / f"more-{file.name}")
    lowland.train("ssl/dinov2", f"data.source={photos}", *backbone, out=tmp_path / "runs/second")
    cells = json.loads(cli("report", tmp_path / "runs", "--baseline", "second", "--format", "json").out)
    assert sorted(cell["method"] for cell in cells) == ["first", "first", "second", "second"]
    shared = [(cell["method"], cell["runs"], cell["baseline"]) for cell in cells if cell["dataset"] == "shared images"]
    assert shared == [("first", 16, "second"), ("second", 16, None)]
