"""`--columns`, `--published`, the further metrics and the best in bold."""

import json
import re
import shutil
import subprocess
from importlib.resources import files
from statistics import fmean

import pytest
import yaml

import lowland
from lowland.data.benchmarks import BENCHMARKS
from tests.commands.report.test_report import two_methods, write_log
from tests.helpers import tiny
from tests.inputs import write_images


@pytest.fixture
def report(cli, tmp_path):
    def run(*options, folder=tmp_path):
        return " ".join(cli("report", folder, *options).out.split())

    return run


def two_data_sets(root):
    two_methods(root)
    for trial in range(3):
        for domain in range(4):
            for name, score in (("ERM", 0.8), ("SAM", 0.7)):
                write_log(root, [domain], [(0.9, score, 0)], name, trial, dataset="VLCS")


def test_data_sets_side_by_side_with_their_mean_and_the_best_in_bold(report, tmp_path):
    two_data_sets(tmp_path)
    table = report("--columns", "dataset", "--format", "markdown")
    assert "| method | PACS | VLCS | mean | vs ERM | seeds |" in table
    assert "| ERM | 61.5 ± 5.8 | **80.0** ± 0.0 | **70.8** ± 2.9 | | 3 |" in table
    assert "| SAM | **63.5** ± 6.4 | 70.0 ± 0.0 | 66.8 ± 3.2 | -4.0 ± 0.3‡ | 3 |" in table
    errors = report("--columns", "dataset", "--format", "latex", "--metric", "error")
    assert r"SAM & \textbf{36.5} $\pm$ 6.4 & 30.0" in errors
    write_log(tmp_path, [0], [(0.9, 0.99, 0)], "IRM")
    assert "IRM n/a* n/a n/a*" in report("--columns", "dataset")


def test_the_worst_domain_is_taken_in_each_trial(report, tmp_path):
    for trial, scores in enumerate([(0.2, 0.9, 0.9, 0.9), (0.9, 0.9, 0.4, 0.9)]):
        for domain, score in enumerate(scores):
            write_log(tmp_path, [domain], [(0.9, score, 0)], trial=trial)
    assert "75.0 ± 2.5 30.0 ± 10.0 2" in report("--metric", "accuracy,worst_domain")
    assert "sketch worst seeds" in report("--metric", "worst_domain")


def test_published_rows_are_marked_never_bold_and_only_of_the_same_columns(report, tmp_path):
    two_methods(tmp_path)
    table = report("--published", "--format", "markdown")
    assert "| ERM (published) | DomainBed, ResNet-50 | 84.7 | 80.8 | 97.2 | 79.3 | 85.5 | | |" in table
    assert "| SFT (published) | Li et al. 2025, ResNet-50 | | | | | 88.3 | | |" in table
    assert "**63.5**" in table
    assert "not run here" in table
    records = json.loads(report("--published", "--format", "json"))
    assert {(bool(each["published"]), each["runs"]) for each in records} == {(False, 3), (True, 0)}
    assert "published" not in report("--format", "json")
    (part := tmp_path / "part").mkdir()
    write_log(part, [0], [(0.9, 0.5, 0)]), write_log(part, [1], [(0.9, 0.5, 0)])
    assert "85.5" not in report("--published", folder=part)


def test_the_published_figures_are_whole_and_their_means_agree():
    for paper in yaml.safe_load((files("lowland.commands.report") / "published.yaml").read_text("utf-8")):
        for figures in paper["rows"].values():
            for column, figure in zip(paper["columns"], figures, strict=True):
                if isinstance(figure, list):
                    assert len(figure) == len(BENCHMARKS[column["dataset"]].domains) + 1
                    assert fmean(figure[:-1]) == pytest.approx(figure[-1], abs=0.11)


def test_a_swept_key_as_the_columns(report, refusal, tmp_path):
    source = write_images(tmp_path / "cifar10", ["cat", "dog"], count=170, size=8)
    runs, results = tmp_path / "runs", {}
    for method in ("erm", "fixmatch"):
        for labels, rate in ((250, 0.01), (40, 0.03), (6, 0.1)):
            keys = f"data.source={source}", "data.test=0.2", f"data.labels={labels}", f"optimizer.lr={rate}", "steps=2"
            results[method, str(labels)] = lowland.train(*tiny("ssl", method, *keys), out=runs / f"{method}{labels}")
    for metric in ("accuracy", "balanced_accuracy"):
        records = json.loads(report("--columns", "data.labels", "--format", "json", "--metric", metric, folder=runs))
        found = {(each["method"], each["column"]): each["mean"] for each in records}
        assert found == {key: getattr(result, metric) for key, result in results.items()}
    table = report("--columns", "data.labels", "--published", "--format", "markdown", folder=runs)
    assert "| method | settings | 6 | vs erm | 40 | vs erm | 250 | vs erm | seeds |" in table
    assert "| FixMatch (published) | USB, WRN-28-2, best test step | | | 91.7 | | 95.0 | | |" in table
    # Each number of labels has its own best.
    assert report("--format", "markdown", folder=runs).count("**") >= 6
    assert "offer: data.labels, dataset, optimizer.lr" in refusal("report", runs, "--columns", "data.label")
    # A method that lacks a column is still a rival in the others, and a split that differs between them is named.
    shutil.rmtree(runs / "fixmatch250"), shutil.rmtree(runs / "fixmatch40")
    table = report("--columns", "optimizer.lr", "--format", "markdown", folder=runs)
    best = max(results[method, "6"].accuracy for method in ("erm", "fixmatch"))
    assert set(re.findall(r"\*\*(.*?)\*\*", table)) == {f"{100 * best:.1f}"}
    assert "The columns also differ in data.labels." in table


def test_one_held_out_domain_is_not_passed_off_as_its_data_set(report, tmp_path):
    write_log(tmp_path, [3], [(0.9, 0.5, 0)])
    assert "PACS (sketch alone)" in report("--columns", "dataset")


def test_an_unfinished_run_keeps_an_auto_that_is_a_value_of_its_own(report, tmp_path):
    for rho in ("0.1", "auto"):
        lowland.train(*tiny("ssl", "iam", f"iam.rho={rho}", "steps=1"), out=tmp_path / rho)
    (tmp_path / "auto/result.json").unlink()
    assert "iam iam.rho=auto n/a*" in report()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_with_published_rows_compiles(cli, tmp_path):
    (runs := tmp_path / "runs").mkdir()
    two_data_sets(runs)
    tables = [
        cli("report", runs, "--published", "--format", "latex", *more).out for more in ([], ["--columns", "dataset"])
    ]
    lines = r"\documentclass{article}\usepackage{booktabs}\begin{document}", *tables, r"\end{document}"
    (tmp_path / "paper.tex").write_text("\n".join(lines))
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "paper.pdf").exists()
