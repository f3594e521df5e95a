import json
import re
from pathlib import Path

import pytest

from lowland.commands.sweep.plan import draw_settings, plan
from lowland.run.recipes import changed, load_recipe
from tests.helpers import TINY, same_bits, weights_of
from tests.inputs import domain_folders, write_images


@pytest.fixture
def sweep(tmp_path):
    data = write_images(tmp_path / "data", domain_folders())
    return "sweep", "domaingen/digits", *TINY, f"data.source={data}", "--out", tmp_path / "runs"


@pytest.mark.parametrize(("task", "more"), [("ssl", ()), ("domaingen", ("data.test_domain=75",))])
def test_train_and_sweep_find_each_others_runs(task, more, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = f"{task}/digits", *TINY, *more, "method=erm"
    cli("train", *arguments)
    assert "1 finished, 1 to go" in cli("sweep", *arguments, "--seeds", 2).err
    assert "is finished" in cli("train", *arguments, "seed=1").err
    assert len(list(Path("runs").rglob("result.json"))) == 2


@pytest.mark.parametrize("listed", ["workers=0,1", "log_every=1,2", "track_curvature=false,true"])
def test_a_list_that_would_make_one_row_is_refused(listed, refusal, sweep):
    assert "changes no result" in refusal(*sweep, listed)


def test_lists_seeds_domains_and_draws_multiply_but_a_part_counts_only_where_it_is_used():
    jobs = plan(
        "domaingen/digits", ["method=erm,sam", "sam.rho=0.01,0.1"], Path("out"), seeds=2, draws=3, cross_domain=False
    )
    assert len(jobs) == len({str(job.recipe.sections()) for job in jobs}) == (1 + 2) * 2 * 6 * 3
    assert {job.recipe.parts["sam"].rho for job in jobs if "sam" in job.recipe.parts} == {0.01, 0.1}


def test_the_runs_that_hold_out_two_domains_are_made_on_request():
    def held_out(*overrides, extra):
        jobs = plan("domaingen/digits", list(overrides), Path("out"), seeds=1, draws=1, cross_domain=extra)
        return [len(job.recipe.settings.data.test_domains) for job in jobs]

    assert held_out(extra=False) == [1] * 6
    assert held_out(extra=True) == [1] * 6 + [2] * 15
    assert sorted(held_out("data.test_domain=0,75", extra=True)) == [1] * 2 + [2] * 9


def test_the_search_draws_from_domainbeds_ranges_after_the_defaults():
    sft, erm = (load_recipe("domaingen/pacs", f"method={method}") for method in ("sft", "erm"))
    assert draw_settings(sft, 0, pinned=()) == {}
    draws = [draw_settings(sft, draw, pinned=["sft.lambda2"]) for draw in range(1, 400)]
    found = {key: [draw[key] for draw in draws] for key in draws[0]}
    assert set(found.pop("model.dropout")) == {0, 0.1, 0.5}
    assert set(found.pop("sam.rho")) == {0.01, 0.02, 0.03, 0.05, 0.1}
    assert set(found.pop("batch_size")) <= set(range(8, 46))
    ranges = {"optimizer.lr": (1e-5, 10**-3.5), "optimizer.weight_decay": (1e-6, 1e-2), "sft.alpha": (10**0.5, 1e3)}
    assert found.keys() == {*ranges, "sft.lambda1"}
    for key, (low, high) in ranges.items():
        assert low <= min(found[key]) < 1.3 * low < high / 1.3 < max(found[key]) <= high
    assert draw_settings(erm, 1, pinned=()).items() < draws[0].items()
    assert draw_settings(changed(erm, {"seed": 1}), 1, pinned=()) != draw_settings(erm, 1, pinned=())


def test_a_wider_sweep_skips_finished_runs_resumes_broken_ones_and_reports_all(cli, sweep, tmp_path):
    cli(*sweep, "method=erm")
    kept, broken, _ = sorted(path.parent for path in tmp_path.rglob("result.json"))
    written, weights = (kept / "result.json").stat().st_mtime_ns, weights_of(broken)
    (broken / "result.json").unlink()
    assert "n/a*" in cli("report", tmp_path / "runs").out

    printed = cli(*sweep, "method=erm,sft")
    assert "6 runs" in printed.err
    assert "2 finished, 4 to go" in printed.err
    assert "Resuming at step 4" in printed.err
    assert (kept / "result.json").stat().st_mtime_ns == written
    assert same_bits(weights, weights_of(broken))
    assert "method art photo sketch mean vs erm seeds" in " ".join(printed.out.split())

    cells = json.loads(cli("report", tmp_path / "runs", "--format", "json").out)
    results = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("result.json"))]
    assert [(c["method"], c["mean"]) for c in cells if c["domain"] != "mean"] == [
        (r["method"], r["accuracy"]) for r in results
    ]


def test_a_search_with_extra_runs_serves_every_selection_rule(cli, sweep, tmp_path):
    cli(*sweep, "method=erm", "data.test_domain=art", "--search", 2, "--cross-domain")
    for rule in ("source", "cross-domain", "oracle"):
        (cell,) = json.loads(cli("report", tmp_path / "runs", "--select", rule, "--format", "json").out)
        assert (cell["domain"], cell["draws"], cell["runs"], cell["complete"]) == ("art", 2, 1, True)


def test_listed_values_are_separate_cells_and_a_failed_run_stops_no_other(cli, tmp_path):
    printed = cli(
        "sweep", "ssl/digits", *TINY, "method=erm", "optimizer.lr=1e38,0.1", "--seeds", 2, "--out", tmp_path, code=1
    )
    assert "2 of 4 runs failed" in printed.err
    cells = json.loads(cli("report", tmp_path, "--format", "json").out)
    assert [(c["settings"], c["domain"], c["runs"], c["complete"]) for c in cells] == [
        ({"optimizer.lr": 0.1}, None, 2, True),
        ({"optimizer.lr": 1e38}, None, 0, False),
    ]


def test_a_dry_run_counts_and_estimates_and_writes_nothing(cli, sweep, tmp_path, monkeypatch):
    monkeypatch.setattr("lowland.commands.sweep.estimate.TIMED_SECONDS", 0)
    printed = cli(*sweep, "method=erm,sam", "steps=100000000", "--seeds", 2, "--dry-run")
    assert re.fullmatch(
        r"12 runs in .*: 0 finished, 12 to go, in about [\d.]+ days if run one by one on .*\n", printed.out
    )
    assert not (tmp_path / "runs").exists()


def test_all_faults_are_found_before_the_first_run(refusal, sweep, tmp_path):
    message = refusal(*sweep, "method=erm,sft", "data.test_domain=art,[art,photo],skech", "model.name=cnn-8,cnn")
    assert all(fault in message for fault in ("'sketch' is the only one", "no domain 'skech'", "Unknown model 'cnn'"))
    assert "Set data.val" in refusal("sweep", "ssl/digits", "--search", 2, "--out", tmp_path / "runs")
    assert "would do nothing" in refusal(*sweep, "method=erm,sam", "iam.rho=0.1")
    assert not (tmp_path / "runs").exists()


def test_a_search_takes_the_recipes_own_ranges(refusal, tmp_path):
    ranges = "{optimizer.lr: [0.1, 10], batch_size: null, optimizer.name: [sgd, adam], steps: [5, 9], sam.rho: [0, 1]}"
    (recipe := tmp_path / "own.yaml").write_text(f"base: domaingen/digits\nsearch: {ranges}\n")
    first, *jobs = plan(str(recipe), ["method=erm", "data.test_domain=75"], tmp_path, 1, 40, False)
    rates = [job.recipe.settings.optimizer.lr for job in jobs]
    assert (min(rates) > 0.1, max(rates) < 10, 10 < sum(rate < 1 for rate in rates) < 30) == (True, True, True)
    assert {job.recipe.settings.batch_size for job in jobs} == {first.recipe.settings.batch_size}
    assert {job.drawn["steps"] for job in jobs} == {5, 6, 7, 8, 9}
    assert {job.drawn["optimizer.name"] for job in jobs} == {"sgd", "adam"}
    for key, cause in (("optimizer.rate=[1,2]", "unknown key"), ("seed=[1,9]", "no search"), ("steps=3", "LOW, HIGH")):
        assert cause in refusal("sweep", "domaingen/digits", f"search.{key}", "--search", 2, "--dry-run")


def test_a_rate_outside_domainbeds_range_is_searched_around_itself(tmp_path):
    jobs = plan("domaingen/digits", ["data.test_domain=75", "method=erm"], tmp_path, 1, 9, False)
    assert all(0.01 / 3 <= job.recipe.settings.optimizer.lr <= 0.03 for job in jobs)
