from dataclasses import replace

import numpy as np
import pytest

from lowland.utils.messages import InputError
from tests.helpers import make_experiment, table_of
from tests.inputs import write_images


def split_of(*overrides):
    experiment = make_experiment("ssl/digits", *overrides)
    return experiment.split, experiment.table.labels


@pytest.mark.parametrize("seed", range(3))
def test_labels_are_balanced_and_stay_in_the_pool_and_no_other_role_does(seed):
    split, labels = split_of(f"seed={seed}", "data.val=0.1")
    assert np.bincount(labels[split.labeled]).tolist() == [4] * 10
    assert np.bincount(labels[split.val]).tolist() == [40] * 10
    assert set(split.labeled) < set(split.pool)
    assert sorted([*split.pool, *split.val, *split.test]) == list(range(5000))


def test_the_split_depends_on_the_split_seed_alone_and_never_changes():
    labeled = split_of("data.labels=10")[0].labeled.tolist()
    assert labeled == [625, 732, 801, 1367, 1596, 1753, 2039, 2080, 2758, 3724]
    assert split_of("data.labels=10", "seed=5", "data.split_seed=0", "method=erm")[0].labeled.tolist() == labeled
    assert split_of("data.labels=10", "seed=5")[0].labeled.tolist() != labeled
    assert set(labeled) < set(split_of("data.labels=250")[0].labeled)


def test_an_uneven_count_or_a_rare_class_comes_as_close_as_it_can_and_says_so(tmp_path, capsys):
    write_images(tmp_path, ["common", "usual"], count=9), write_images(tmp_path, ["rare"], count=2)
    split, labels = split_of(f"data.source={tmp_path}", "data.labels=11")
    assert sorted(np.bincount(labels[split.labeled])) == [2, 4, 5]
    assert "classes have 2 to 5 each" in capsys.readouterr().err


def test_another_suites_indices_are_taken_as_they_are(tmp_path):
    indices = list(range(100, 110))
    np.save(tmp_path / "usb.npy", indices)
    (tmp_path / "list.txt").write_text("\r\n".join(map(str, indices)))
    for given in (indices, tmp_path / "usb.npy", tmp_path / "list.txt"):
        split, _ = split_of(f"data.labels={given}", "data.val=0.9")
        assert split.labeled.tolist() == indices
        assert not set(indices) & set(split.val)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("4001", "only 4,000 labeled training images"),
        ("9", "too few for one in each of 10 classes"),
        ("[0,1,4000]", "lists 4000, which is not the index"),
        ("[0,1,1]", "lists 1 more than once"),
        ("[0,1,2,3,4,5,6,7,8]", "No labeled training image is of class '9'"),
    ],
)
def test_labels_that_cannot_be_had_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        split_of(f"data.labels={labels}")


def test_an_empty_class_is_named(tmp_path):
    (write_images(tmp_path, ["cat", "dog"]) / "eel").mkdir()
    with pytest.raises(InputError, match="class 'eel'"):
        split_of(f"data.source={tmp_path}", "data.labels=null")


def test_indices_that_give_a_benchmark_uneven_classes_are_of_another_order(tmp_path):
    source = write_images(tmp_path / "cifar10", ["cat", "dog"], count=10)
    table, keys = replace(table_of(source), is_benchmark=True), ("ssl/cifar10", f"data.source={source}")
    assert len(make_experiment(*keys, "data.labels=[0,1,10,11]", table=table).split.labeled) == 4
    with pytest.raises(ValueError, match="another order"):
        make_experiment(*keys, "data.labels=[0,1,2,11]", table=table)
