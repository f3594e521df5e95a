import json
import math
from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image

import lowland
from lowland.commands.measure.readings import OF_A_DOMAIN
from lowland.curvature.landscape import Landscape
from lowland.curvature.operators import Curvature
from lowland.models.scoring import EvalLoader
from tests.helpers import PLAIN, make_experiment, make_step, table_of, tiny, trained_weights_of, weights_of
from tests.inputs import domain_folders, write_images

QUICK = "--images", 8, "--probes", 2, "--trust-code"
SEEDS = tiny("ssl", "erm", PLAIN, "steps=30", "evaluate_every=30", "checkpoint_every=30")


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, features: 2 * features)
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda context, gradient: 2 * gradient))


class NoSecondDerivative(torch.nn.Module):
    def forward(self, features):
        return Doubled.apply(features)


def awkward_net(num_classes, in_chans):
    layers = torch.nn.Flatten(), torch.nn.Linear(64, 64), NoSecondDerivative(), torch.nn.Linear(64, num_classes)
    return torch.nn.Sequential(*layers)


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeds")
    for seed in range(3):
        lowland.train(*SEEDS, f"seed={seed}", out=root / f"seed={seed}")
    return root


def test_several_runs_get_their_gaps_bounds_seed_measures_and_ranks(seeds, cli, tmp_path):
    found = json.loads(cli("measure", seeds, *QUICK, "--format", "json", "--pictures", tmp_path).out)
    models = [lowland.load(run["run"], trust_code=True) for run in found["runs"]]
    experiment, first = make_experiment(*SEEDS), found["runs"][0]

    def predictions(model, rows):
        return model._model(
            Landscape.of(
                model._model, experiment.table, EvalLoader(experiment.table.images, model.backbone.preprocessing), rows
            ).images
        ).softmax(1)

    def accuracy(rows):
        return np.mean(predictions(models[0], rows).argmax(1).numpy() == experiment.table.labels[rows])

    assert first["gap"] == pytest.approx(accuracy(experiment.split.labeled) - accuracy(experiment.split.test))
    own, *others = (predictions(model, experiment.split.test).detach() for model in models)
    start = make_step(*SEEDS)[0].network.weights
    moved = sum((weights_of(seeds / "seed=0")[name] - weight).square().sum().item() for name, weight in start.items())
    rate = 0.05 * math.cos(7 * math.pi * 29 / (16 * 30))
    expected = {
        "seed_inconsistency": np.mean([(own * (own / other).log()).sum(1).mean() for other in others]),
        "seed_disagreement": np.mean([(own.argmax(1) != other.argmax(1)).float().mean() for other in others]),
        "information_bound": math.sqrt(690 * 0.25 / 20 * math.log(2 * 4 * moved / (rate * 690) + 1)),
    }
    assert {name: reading["value"] for name, reading in first["measures"].items()} == pytest.approx(expected, rel=1e-4)
    assert first["measures"]["information_bound"]["vacuous"] == (expected["information_bound"] >= 1)

    for name in OF_A_DOMAIN:
        points = [(run["domains"][0]["measures"][name]["value"], run["gap"]) for run in found["runs"]]
        agreement = [np.sign((a[0] - b[0]) * (a[1] - b[1])) for a, b in combinations(points, 2)]
        assert found["kendall"][name]["tau"] == pytest.approx(np.mean(agreement))
    assert {path.name for path in tmp_path.iterdir()} == {"against-gap.png", *(f"surface-{n}.png" for n in (1, 2, 3))}


def test_a_frozen_run_is_measured_on_its_features_as_on_its_images(backbone, cli, tmp_path):
    source = write_images(tmp_path / "data", ["cat", "dog"])
    keys = f"data.source={source}", "data.labels=null", "model.frozen=true", *backbone
    run = lowland.train(*tiny("ssl", "erm", *keys), out=tmp_path / "run").path
    cli("measure", run, "--only", "hessian_top", "--pictures", tmp_path / "pictures")
    model, table = lowland.load(run), table_of(source)
    model._model.load_state_dict(trained_weights_of(run))
    whole = Landscape.of(
        model._model, table, EvalLoader(table.images, model.backbone.preprocessing), table.rows("train")
    )
    found = json.loads((run / "measures.json").read_text())["hessian_top"]["value"]
    assert found == pytest.approx(Curvature(whole, "hessian").top()[0].item(), rel=1e-2)


@pytest.mark.slow
def test_a_domain_run_has_a_column_for_each_domain_and_a_row_of_refined_surfaces(cli, tmp_path):
    source = write_images(tmp_path / "data", domain_folders())
    data = f"data.source={source}", "data.test_domain=sketch", "data.labels=null"
    lowland.train(*tiny("domaingen", "sft", *data), out=tmp_path / "run")
    source.rename(tmp_path / "moved")
    arguments = "measure", tmp_path / "run", f"data.source={tmp_path / 'moved'}", *QUICK, "--pictures", tmp_path
    printed = cli(*arguments).out
    assert printed.splitlines()[1].split() == ["art", "photo", "sketch", "(held", "out)"]
    assert "kipped" not in printed
    assert "indicators, not guarantees" in printed
    with_refiner = Image.open(tmp_path / "surface.png").height
    (tmp_path / "run/checkpoint.pt").write_text("damaged")
    assert "has no checkpoint" in cli(*arguments).err
    assert Image.open(tmp_path / "surface.png").height < 0.6 * with_refiner


def test_a_linked_run_is_measured_and_a_fitted_head_has_no_bound(cli, tmp_path):
    lowland.train(*tiny("ssl", "erm", "model.fit_head=true"), out=tmp_path / "elsewhere")
    (runs := tmp_path / "runs").mkdir()
    (runs / "link").symlink_to(tmp_path / "elsewhere")
    (runs / "loop").symlink_to(runs)
    (run,) = json.loads(cli("measure", runs, *QUICK, "--only", "information_bound", "--format", "json").out)["runs"]
    assert "its head was fitted" in run["measures"]["information_bound"]["skipped"]


def test_a_report_shows_what_was_measured_and_never_pools_other_sample_sizes(cli, refusal, tmp_path):
    source = write_images(tmp_path / "data", domain_folders("abcd"))
    arguments = tiny("domaingen", "erm", f"data.source={source}", "data.test_domain=a", "data.labels=null")
    cli("sweep", *arguments, "--seeds", 2, "--out", runs := tmp_path / "runs")
    found = json.loads(cli("measure", runs, *QUICK, "--only", "sharpness_gap", "--format", "json").out)["runs"]
    gaps = []
    for run in found:
        assert [list(domain["measures"]) for domain in run["domains"]] == [["sam_sharpness"]] * 4
        _, *sources = (domain["measures"]["sam_sharpness"]["value"] for domain in run["domains"])
        gaps.append(2 * (max(sources) - min(sources)) / 3)  # the mean over the three pairs
        assert run["measures"] == {"sharpness_gap": {"value": pytest.approx(gaps[-1]), "stderr": None}}

    cli("measure", found[0]["run"], *QUICK, "--only", "local_inconsistency")
    report = "report", runs, "--metric", "sharpness_gap,local_inconsistency"
    gap, inconsistency = json.loads(cli(*report, "--format", "json").out)
    assert (gap["mean"], gap["stderr"]) == pytest.approx((np.mean(gaps), abs(gaps[0] - gaps[1]) / 2))
    assert (inconsistency["runs"], inconsistency["complete"]) == (1, False)
    assert f"{gap['mean']:#.3g} ± " in cli(*report).out
    cli("measure", found[1]["run"], *QUICK, "--probes", 3, "--only", "local_inconsistency")
    assert "the same --probes" in refusal(*report)
    cli("measure", found[0]["run"], *QUICK, "--only", "sharpness_gap", "--images", 4)
    assert "on 4 images in some runs, and on 8 in others" in refusal(*report)


def test_a_measure_that_does_not_apply_is_skipped_with_the_reason_and_the_others_print(cli, tmp_path):
    lowland.train(*tiny("ssl", "erm", "model.name=tests.commands.measure.test_measure:awkward_net"), out=tmp_path)
    printed = cli("measure", tmp_path, *QUICK).out
    assert "Skipped Hessian, top eigenvalue; Hessian, trace" in printed
    assert "torch cannot work it out for this model" in printed
    assert "skipped" not in next(line for line in printed.splitlines() if line.startswith("SAM sharpness"))


@pytest.mark.parametrize(
    ("name", "stand_in", "reason"),
    [("landscape.os.sysconf", lambda _: 1, "it needs 0.0 GB"), ("operators.find_spec", lambda _: None, "extra")],
)
def test_so_is_one_that_lacks_memory_or_its_library(name, stand_in, reason, seeds, cli, monkeypatch):
    monkeypatch.setattr(f"lowland.curvature.{name}", stand_in)
    measures = json.loads(cli("measure", seeds / "seed=0", *QUICK, "--format", "json").out)["runs"][0]["domains"][0]
    assert reason in measures["measures"]["hessian_top"]["skipped"]
    assert measures["measures"]["sam_sharpness"]["value"] > 0


def test_bad_input_is_refused_before_any_work(seeds, refusal, tmp_path):
    assert "holds no run" in refusal("measure", seeds, tmp_path, *QUICK)
    assert "--trust-code" in refusal("measure", seeds)
    assert "steps cannot change" in refusal("measure", seeds, "steps=1")
    assert "with --pictures" in refusal("measure", seeds, "--pictures", seeds / "seed=0/result.json")
    assert "Did you mean 'sharpness_gap'?" in refusal("measure", seeds, "--only", "sharpness-gap")
    assert "at least 2" in refusal("measure", seeds, "--probes", 1)
    assert "Name the original" in refusal("measure", seeds, "data.source=rotated-digits", *QUICK)
