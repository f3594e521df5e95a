"""Selection and statistics, on logs in DomainBed's format whose right answers can be read off."""

import csv
import io
import json
import re
import shutil

import pytest

import lowland
from lowland.utils.formatting import for_csv, for_latex, for_markdown
from tests.helpers import TINY, log_of, tiny
from tests.inputs import domain_folders, write_images

DOMAINS = ["art_painting", "cartoon", "photo", "sketch"]


def write_log(root, held_out, steps, algorithm="ERM", trial=0, draw=0, **arguments):
    """Each step is (the sources' "out" accuracy, the held-out domains' "in" accuracy, and their "out" accuracy)."""
    arguments |= {
        "dataset": arguments.get("dataset", "PACS"),
        "algorithm": algorithm,
        "test_envs": held_out,
        "trial_seed": trial,
        "hparams_seed": draw,
    }
    lines = []
    for index, (val, test, oracle) in enumerate(steps):
        line = {"step": 300 * index, "args": arguments, "hparams": {"lr": draw}}
        for domain in range(4):
            inside, outside = (test, oracle) if domain in held_out else (1.0, val)
            line |= {f"env{domain}_in_acc": inside, f"env{domain}_out_acc": outside}
        lines.append(json.dumps(line))
    path = root / str(len(list(root.iterdir()))) / "results.jsonl"
    path.parent.mkdir()
    path.write_text("\n".join(lines))  # with no newline at the end
    return path


@pytest.fixture
def cells(cli, tmp_path):
    return lambda *options: json.loads(cli("report", tmp_path, "--format", "json", *options).out)


def test_each_rule_picks_its_own_step_and_draw(cells, tmp_path):
    write_log(tmp_path, [0], [(0.5, 0.11, 0.9), (0.8, 0.12, 0.1), (0.8, 0.13, 0.2)])
    write_log(tmp_path, [0], [(0.6, 0.21, 0.1), (0.7, 0.22, 0.1), (0.1, 0.23, 0.3)], draw=1)
    for source in (1, 2, 3):
        write_log(tmp_path, [0, source], [(0.99, 0.3, 0.99)] * 3)
        # The best step here is the last, but one of the three runs lacks it.
        log = write_log(
            tmp_path, [0, source], [(0.9, 0.5, 0.9), (0.9, 0.4, 0.9), (0.9, 0.9, 0.9)][: 3 - source // 3], draw=1
        )
        log.with_name("done").touch()
    found = {rule: cells("--select", rule)[0]["mean"] for rule in ("source", "cross-domain", "oracle")}
    assert found == {"source": 0.12, "cross-domain": 0.21, "oracle": 0.23}


def test_a_log_that_was_appended_to_holds_several_runs_and_the_last_of_each_counts(cells, tmp_path):
    runs = ([0], 0.1), ([1], 0.7), ([0], 0.6)
    logs = [write_log(tmp_path, held_out, [(0.95, score, 0)] * 2) for held_out, score in runs]
    logs[0].write_text("\n".join(log.read_text() for log in logs))
    logs[1].unlink(), logs[2].unlink()
    assert [cell["mean"] for cell in cells()][:2] == [0.6, 0.7]


def two_methods(root):
    for trial, base in enumerate([0.5, 0.6, 0.7]):
        for domain in range(4):
            write_log(root, [domain], [(0.9, base + domain / 100, 0)], trial=trial)
            write_log(root, [domain], [(0.9, base + domain / 100 + (trial + 1) / 100, 0)], "SAM", trial)


def test_means_standard_errors_and_paired_differences(cells, tmp_path):
    two_methods(tmp_path)
    found = {(cell["method"], cell["domain"]): cell for cell in cells()}
    assert list(found) == [(method, domain) for method in ("ERM", "SAM") for domain in [*DOMAINS, "mean"]]
    erm, sam = found["ERM", "mean"], found["SAM", "mean"]
    assert (erm["mean"], erm["stderr"], erm["runs"]) == pytest.approx((0.615, 0.1 / 3**0.5, 3))
    assert (sam["difference"], sam["difference_stderr"]) == pytest.approx((0.02, 0.01 / 3**0.5))
    assert (erm["difference"], sam["baseline"]) == (None, "ERM")
    assert cells("--baseline", "SAM")[-1]["difference"] == pytest.approx(-0.02)


def test_the_other_formats_hold_the_same_figures(cli, tmp_path):
    two_methods(tmp_path)
    text, markdown, latex, table = (
        cli("report", tmp_path, "--format", form).out for form in ("text", "markdown", "latex", "csv")
    )
    row = ["SAM", "62.0 ± 6.4", "63.0 ± 6.4", "64.0 ± 6.4", "65.0 ± 6.4", "63.5 ± 6.4", "+2.0 ± 0.6", "3"]
    assert " ".join(row) in " ".join(text.split())
    assert f"| {' | '.join(row)} |" in " ".join(markdown.replace("**", "").split())
    assert " & ".join(row).replace("±", r"$\pm$") + r" \\" in " ".join(re.sub(r"\\textbf{(.*?)}", r"\1", latex).split())
    assert "art painting" in latex
    assert float(list(csv.DictReader(io.StringIO(table)))[-1]["mean"]) == pytest.approx(0.635)


def test_a_missing_or_unfinished_run_marks_its_cell_and_stays_out_of_the_mean(cells, cli, tmp_path):
    for trial, domain in [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]:
        log = write_log(tmp_path, [domain], [(0.5, 0.1, 0), (0.9, 0.5 + trial / 10, 0)], trial=trial)
    log.write_text(log.read_text()[:-20])
    found = [(cell["runs"], cell["complete"], cell["mean"], cell["stderr"] is None) for cell in cells()]
    assert found == [(2, True, 0.55, False), (1, False, 0.5, True), (1, False, 0.5, True), (1, False, 0.5, True)]
    assert "* Incomplete" in cli("report", tmp_path).out


def test_runs_of_other_protocols_or_other_data_are_never_pooled_and_copies_count_once(
    cells, tmp_path_factory, tmp_path
):
    for seed, (data_seed, steps) in enumerate([(0, 4), (0, 4), (0, 2), (1, 4)]):
        data = write_images(tmp_path_factory.mktemp("copy") / "pets", ["cat", "dog"], seed=data_seed)
        overrides = (f"data.source={data}", "data.labels=4", "data.test=0.3", f"steps={steps}", f"seed={seed}")
        lowland.train(*tiny("ssl", "erm", *overrides), out=tmp_path / str(seed))
    shutil.copytree(tmp_path / "0", tmp_path / "backup")
    assert sorted((cell["settings"]["steps"], cell["runs"]) for cell in cells()) == [(2, 1), (4, 1), (4, 2)]
    assert all(cell["settings"]["data.source"].endswith("/pets") for cell in cells())


def test_a_planned_run_belongs_to_its_row_on_whatever_machine_the_report_is_made(cells, cli, tmp_path):
    cli("sweep", "ssl/digits", *TINY, "method=erm", "--seeds", 2, "--out", tmp_path)
    on_a_gpu, unstarted = sorted(path.parent for path in tmp_path.rglob("plan.json"))
    config = on_a_gpu / "config.yaml"
    config.write_text(config.read_text().replace("sync_batchnorm: false", "sync_batchnorm: true"))
    for path in set(unstarted.iterdir()) - {unstarted / "plan.json"}:
        path.unlink()
    assert [(cell["settings"], cell["runs"], cell["complete"]) for cell in cells()] == [({}, 1, False)]


def test_runs_whose_batchnorm_saw_other_images_are_not_pooled(cells, cli, tmp_path):
    sweep = ("sweep", "ssl/digits", *TINY, "method=erm", "--out", tmp_path)
    cli(*sweep), cli(*sweep, "micro_batch=1", "--seeds", 3)
    last = sorted(tmp_path.rglob("result.json"))[-1]
    last.write_text(last.read_text().replace('"processes": 1', '"processes": 2'))
    assert {tuple(cell["settings"].values()) for cell in cells()} == {(None, 1), (1, 1), (1, 2)}


def test_a_mean_that_lacks_a_domain_is_marked(cells, tmp_path):
    for domain in (0, 1):
        write_log(tmp_path, [domain], [(0.9, 0.5, 0)])
    assert [cell["complete"] for cell in cells()] == [True, True, False]


def test_domainbeds_results_stand_beside_ours(cells, tmp_path_factory, tmp_path):
    data = write_images(tmp_path_factory.mktemp("data"), domain_folders(DOMAINS))
    lowland.train(
        "domaingen/digits", *TINY, f"data.source={data}", "method=erm", "data.test_domain=photo", out=tmp_path / "ours"
    )
    write_log(tmp_path, [2], [(0.9, 0.8, 0)])
    found = [(cell["dataset"], cell["domain"], cell["settings"], cell["difference"]) for cell in cells()]
    assert found == [("PACS", "photo", {"suite": suite}, None) for suite in ("Lowland", "DomainBed")]


def test_without_validation_the_headline_is_the_last_step_and_only_the_oracle_peeks(cells, tmp_path):
    lowland.train(*tiny("ssl", "erm", "steps=8", "evaluate_every=1", "ema=null", "optimizer.lr=2"), out=tmp_path)
    scores = [line["accuracy/test"] for line in log_of(tmp_path)]
    assert cells()[0]["mean"] == scores[-1] < max(scores) == cells("--select", "oracle")[0]["mean"]


def test_each_metric_is_that_of_the_selected_step_and_draw(cells, cli, tmp_path):
    write_log(tmp_path, [0], [(0.5, 0.11, 0.9), (0.8, 0.12, 0.1)])
    write_log(tmp_path, [0], [(0.6, 0.21, 0.1), (0.1, 0.23, 0.3)], draw=1)
    for rule, expected in {"source": [0.8, 0.12], "oracle": [0.1, 0.23]}.items():
        found = {cell["metric"]: cell["mean"] for cell in cells("--metric", "val_accuracy,accuracy", "--select", rule)}
        assert [found["val_accuracy"], found["accuracy"]] == pytest.approx(expected)
    assert "12.0" not in cli("report", tmp_path, "--metric", "val_accuracy").out
    assert cli("report", tmp_path, "--metric", "val_accuracy,accuracy,minutes").out.splitlines()[4].split() == [
        *("ERM", "80.0", "12.0", "n/a*", "1", "2")
    ]


def test_a_run_without_test_images_has_its_validation_accuracy_and_its_time(cells, tmp_path_factory, tmp_path):
    data = write_images(tmp_path_factory.mktemp("pets"), ["cat", "dog"])
    result = lowland.train(*tiny("ssl", "erm", f"data.source={data}", "data.labels=4", "data.val=0.3"), out=tmp_path)
    found = cells("--metric", "accuracy,val_accuracy,minutes")
    assert [cell["mean"] for cell in found] == [None, result.val_accuracy, result.seconds / 60]


def test_a_baseline_with_its_own_settings_is_used_where_it_is_the_only_one_or_is_named(cells, cli, refusal, tmp_path):
    def sweep(*overrides):
        cli("sweep", "ssl/digits", *TINY, "evaluate_every=4", *overrides, "--out", tmp_path)

    def differences(*options):
        found = cells(*options)
        return [cell["mean"] for cell in found], [cell["difference"] for cell in found]

    sweep("method=erm", "optimizer.lr=0.5"), sweep("method=sam", "sam.rho=0,1", "data.labels=40")
    (erm, sam, wide_sam), found = differences()
    assert len({erm, sam, wide_sam}) == 3
    assert found == [None, sam - erm, wide_sam - erm]
    assert differences("--baseline", "sam")[1] == [None, None, None]
    assert differences("--baseline", "sam sam.rho=0")[1] == [None, wide_sam - sam, erm - sam]
    assert "No run is of the --baseline sam sam.rho=2" in refusal("report", tmp_path, "--baseline", "sam sam.rho=2")
    sweep("method=vgd", "data.labels=20")
    assert differences()[1][-1] is None  # other labels are another problem


def test_what_cannot_be_reported_is_refused(refusal, tmp_path):
    assert "no runs" in refusal("report", tmp_path)
    assert "no folder" in refusal("report", tmp_path / "nowhere")
    log = write_log(tmp_path, [0], [(0.9, 0.8, 0)])
    assert "--cross-domain" in refusal("report", tmp_path, "--select", "cross-domain")
    assert "Choose from: ERM" in refusal("report", tmp_path, "--baseline", "sam")
    assert "Choose from: accuracy, error, balanced_accuracy" in refusal(
        "report", tmp_path, "--metric", "accuracy,speed"
    )
    log.write_text('{"question": 1}\n')
    assert "not a DomainBed log" in refusal("report", tmp_path)


def test_names_stay_text():
    assert [for_csv(name) for name in ("=1+1", "@x", "-5", "cat")] == ["'=1+1", "'@x", "-5", "cat"]
    assert for_latex(r"\input{a}_50%") == r"\textbackslash{}input\{a\}\_50\%"
    assert for_markdown("a|b <i> *c*\n_d_ e_f") == r"a\|b \<i\> \*c\* \_d\_ e_f"
