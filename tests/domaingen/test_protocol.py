import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import lowland
from lowland.data.images import Arrays
from lowland.data.reading import join
from lowland.data.settings import DataSettings
from lowland.data.sources.base import Categories, SourceSplit
from lowland.data.sources.listing import Account
from lowland.domaingen.protocol import domain_seed
from lowland.run.stages.train import trial_step
from lowland.utils.messages import InputError
from tests.helpers import CPU, TINY, log_of, make_experiment, same_bits, tiny, weights_of
from tests.inputs import domain_folders, write_images

# For trial 0: each domain's seed, its "out" and "in" sizes, and its first "out" indices.
PACS = {
    "art_painting": (894182419, 409, 1639, [548, 677, 1997, 977, 1553]),
    "cartoon": (1514274641, 468, 1876, [1488, 562, 461, 570, 2092]),
    "photo": (1325548499, 334, 1336, [1441, 1432, 282, 669, 637]),
    "sketch": (1796103049, 785, 3144, [2743, 2083, 2744, 3449, 1159]),
}


def like_pacs(order):
    """A table of PACS's sizes whose row r is image `order[r]` of DomainBed's folders."""
    sizes = [out + inside for _, out, inside, _ in PACS.values()]
    domains = np.repeat(np.arange(4), sizes)[order]
    labels = np.concatenate([np.arange(size) * 7 // size for size in sizes])[order]

    class Named(Arrays):
        def name(self, row):
            return f"pic_{order[row]:05}.jpg"

    source_split = SourceSplit(
        Named(np.random.default_rng(0).integers(0, 256, (len(order), 8, 8), np.uint8)),
        Categories(labels, list("abcdefg")),
        Categories(domains, list(PACS)),
    )
    table = join({"train": [source_split]}, list("abcdefg"), DataSettings(source="copy"), Account())
    return replace(table, is_benchmark=True), np.cumsum([0, *sizes])


def on_folders(root, *overrides):
    return "domaingen/digits", *TINY, f"data.source={root}", *overrides


@pytest.mark.parametrize(
    "order", [np.arange(9991), np.random.default_rng(0).permutation(9991)], ids=["sorted", "shuffled"]
)
def test_the_split_is_domainbeds_however_the_rows_are_listed(order, capsys):
    table, starts = like_pacs(order)
    for index, (name, (seed, out, inside, first)) in enumerate(PACS.items()):
        assert domain_seed(0, index) == seed
        experiment = make_experiment("domaingen/pacs", f"data.test_domain={name}", table=table)
        assert (len(experiment.split.oracle), len(experiment.split.test)) == (out, inside)
        assert (order[experiment.split.oracle[:5]] - starts[index]).tolist() == first
        for source, rows in experiment.by_domain(experiment.split.val).items():
            assert (order[rows[:5]] - starts[list(PACS).index(source)]).tolist() == PACS[source][3]
    assert experiment.describe_data()["dataset"] == "PACS"
    assert capsys.readouterr().err == ""


def test_a_benchmark_with_other_counts_is_warned_of(capsys):
    make_experiment("domaingen/pacs", table=like_pacs(np.arange(9990))[0])
    assert "PACS has 9,990 images in 7 classes, but the published tables used 9,991" in capsys.readouterr().err


def test_a_benchmark_without_file_names_is_not_taken_for_domainbeds_split(capsys):
    table, _ = like_pacs(np.arange(9991))
    make_experiment("domaingen/pacs", table=replace(table, images=Arrays(np.zeros((9991, 8, 8), np.uint8))))
    assert "This copy of PACS lacks its files' names" in capsys.readouterr().err


def test_each_source_domain_has_its_own_labels_pool_and_share_of_the_batch():
    experiment = make_experiment(*tiny("domaingen", "fixmatch"))
    labeled = experiment.by_domain(experiment.split.labeled)
    assert list(labeled) == list(experiment.by_domain(experiment.split.pool)) == ["0", "15", "30", "45", "60"]
    assert all(np.bincount(experiment.table.labels[rows]).tolist() == [2] * 10 for rows in labeled.values())
    batch = trial_step(experiment, CPU)[1][0]
    assert [len(views) for views in batch.labeled + batch.weak + batch.strong] == [4] * 5 + [8] * 10
    assert experiment.table.domains[batch.unlabeled_rows].tolist() == np.repeat(range(5), 8).tolist()


def test_replacing_the_held_out_domain_changes_no_selected_weight(tmp_path):
    write_images(tmp_path / "a", domain_folders(), count=10)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "b" / "photo")
    (
        write_images(tmp_path / "b", ["photo/swap"], count=17, seed=1),
        write_images(tmp_path / "b", ["photo/dog"], count=3, seed=2),
    )
    (tmp_path / "b/photo/swap").rename(tmp_path / "b/photo/cat")
    overrides = (
        "method=fixmatch+iam+sft",
        "fixmatch.threshold=0.55",
        "data.labels=4",
        "data.test_domain=photo",
        "steps=8",
    )
    results = [lowland.train(*on_folders(tmp_path / name, *overrides), out=tmp_path / f"run-{name}") for name in "ab"]
    assert same_bits(weights_of(tmp_path / "run-a"), weights_of(tmp_path / "run-b"))
    assert results[0].step == results[1].step
    assert log_of(tmp_path / "run-a") != log_of(tmp_path / "run-b")


def test_the_first_step_with_the_best_mean_over_source_domains_is_selected(tmp_path):
    result = lowland.train(*tiny("domaingen", "sft", "steps=8", "optimizer.lr=0.3"), out=tmp_path)
    lines = [line for line in log_of(tmp_path) if "accuracy/test/75" in line]
    best = max(lines, key=lambda line: sum(line[f"accuracy/val/{name}"] for name in (0, 15, 30, 45, 60)))
    assert (result.step, result.accuracy, result.selection) == (best["step"], best["accuracy/test/75"], "source")
    logged = {key for line in log_of(tmp_path) for key in line}
    assert {"sharpness/15", "refiner/sharpness_gap", "refiner/pce", "refiner/soft_label_entropy"} < logged
    assert "accuracy/val/75" not in logged


def test_with_no_domain_held_out_all_train_and_a_part_of_each_tests():
    experiment = make_experiment("domaingen/digits")
    split = experiment.split
    assert len(experiment.by_domain(split.labeled)) == len(experiment.by_domain(split.test)) == 6
    assert sorted([*split.labeled, *split.val, *split.test]) == list(range(5000))


def test_a_class_missing_from_one_domain_is_reported_and_shifts_no_label(tmp_path, capsys):
    folders = domain_folders(classes=("ant", "bee", "cat"))
    write_images(tmp_path / "data", [folder for folder in folders if folder != "art/ant"])
    arguments = on_folders(tmp_path / "data", "data.test_domain=photo")
    lowland.train(*arguments, out=tmp_path / "run")
    assert "Domain 'art' has no image of class 'ant'" in capsys.readouterr().err
    classes, table = (
        json.loads((tmp_path / "run/split.json").read_text())["classes"],
        make_experiment(*arguments).table,
    )
    assert all(f"/{classes[label]}/" in table.name_of(row) for row, label in enumerate(table.labels))


def test_a_further_unlabeled_source_never_brings_the_held_out_domain(tmp_path):
    def pools(unlabeled, test_domain):
        overrides = ("method=fixmatch", f"data.unlabeled={tmp_path / unlabeled}", f"data.test_domain={test_domain}")
        experiment = make_experiment(*on_folders(tmp_path / "data", *overrides, "data.test=null"))
        return {name: len(rows) for name, rows in experiment.by_domain(experiment.split.pool).items()}

    write_images(tmp_path / "data", domain_folders())
    write_images(tmp_path, ["rest/images/art", "rest/images/photo", "misspelled/photos", "misspelled/2026"], 3, seed=1)
    assert pools("rest/images", "photo") == pools("rest", "photo") == {"art": 11, "sketch": 8}
    for unclear in ("rest/images/art", "data/photo", "misspelled"):
        with pytest.raises(InputError, match="name no domain of art, photo, sketch"):
            pools(unclear, "photo")
    assert pools("misspelled", "null") == {"art": 8, "photo": 8, "sketch": 8, "": 6}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.test_domain=57", "no domain '57'. Choose from: 0, 15, 30, 45, 60, 75"),
        ("data.test_domain=[0,15,30,45,60]", "sft compares two source domains, but '75' is the only"),
        ("data.test_domain=[0,15,30,45,60,75]", "holds out every domain"),
        ("data.labels=700 data.test=null", "only 672 labeled training images in '0'"),
        ("data.source=digits", "needs a domain for each labeled image"),
    ],
)
def test_bad_domains_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        make_experiment("domaingen/digits", *override.split())
