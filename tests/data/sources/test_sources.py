import gzip
import os
import pickle

import datasets
import numpy as np
import pytest
import torchvision
from PIL import Image
from scipy.io import savemat

from lowland.data.reading import read_table
from lowland.data.settings import DataSettings
from lowland.utils.messages import InputError

RANDOM = np.random.default_rng(0)
NAMES = list("abcdefghij")


def table_of(source, **settings):
    return read_table(DataSettings(source=str(source), **settings))


def noise(*shape):
    return RANDOM.integers(0, 256, shape, dtype=np.uint8)


def write_cifar(folder, files, meta, key, names_key):
    folder.mkdir()
    for name in files:
        (folder / name).write_bytes(pickle.dumps({"data": noise(10, 3072), key: list(range(10))}, protocol=2))
    (folder / meta).write_bytes(pickle.dumps({names_key: NAMES}))


def cifar10(root):
    files = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    write_cifar(root / "cifar-10-batches-py", files, "batches.meta", "labels", "label_names")
    return [torchvision.datasets.CIFAR10(root, train) for train in (True, False)]


def cifar100(root):
    write_cifar(root / "cifar-100-python", ["train", "test"], "meta", "fine_labels", "fine_label_names")
    return [torchvision.datasets.CIFAR100(root, train) for train in (True, False)]


def svhn(root):
    for part in ("train", "test"):
        savemat(root / f"{part}_32x32.mat", {"X": noise(32, 32, 3, 10), "y": np.arange(1, 11, dtype=np.uint8)[:, None]})
    return [torchvision.datasets.SVHN(root, part) for part in ("train", "test")]


def stl10(root):
    (folder := root / "stl10_binary").mkdir()
    (folder / "class_names.txt").write_text("\n".join(NAMES))
    for part in ("train", "test", "unlabeled"):
        noise(10, 3 * 96 * 96).tofile(folder / f"{part}_X.bin")
        np.arange(1, 11, dtype=np.uint8).tofile(folder / f"{part}_y.bin")
    return [torchvision.datasets.STL10(root, part) for part in ("train", "test", "unlabeled")]


def fashion(root):
    (folder := root / "FashionMNIST" / "raw").mkdir(parents=True)
    for prefix in ("train", "t10k"):
        images = np.array([0x803, 10, 28, 28], ">i4").tobytes() + noise(10, 28, 28).tobytes()
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(np.array([0x801, 10], ">i4").tobytes() + bytes(range(10)))
    return [torchvision.datasets.FashionMNIST(root, train) for train in (True, False)]


@pytest.fixture(autouse=True)
def no_checksums(monkeypatch):
    for module in ("cifar", "svhn", "stl10"):
        monkeypatch.setattr(f"torchvision.datasets.{module}.check_integrity", lambda *_: True)


@pytest.mark.parametrize("write", [cifar10, cifar100, svhn, stl10, fashion])
def test_torchvisions_files_read_as_torchvision_reads_them(write, tmp_path):
    expected = [pair for part in write(tmp_path) for pair in part]
    table = table_of(tmp_path)
    assert table.labels.tolist() == [label for _, label in expected]
    assert all(np.array_equal(table.images.open(row), image) for row, (image, _) in enumerate(expected))
    assert len(table.rows("test")) == 10
    assert table.channels == (1 if write is fashion else 3)


def test_compressed_idx_files_are_the_same_data(tmp_path):
    fashion(tmp_path)
    plain = table_of(tmp_path)
    for path in list(tmp_path.rglob("*ubyte")):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert table_of(tmp_path).fingerprint == plain.fingerprint
    assert plain.classes[1] == "Trouser"


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "batches.meta").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="not an array"):
        table_of(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_root_with_two_sets_or_half_of_one_is_refused(tmp_path):
    cifar10(tmp_path), cifar100(tmp_path)
    with pytest.raises(InputError, match="several data sets"):
        table_of(tmp_path)
    (tmp_path / "cifar-100-python" / "test").unlink()
    with pytest.raises(InputError, match="incomplete or damaged"):
        table_of(tmp_path / "cifar-100-python")


def write_parquet(path, names, labels, **columns):
    path.parent.mkdir(exist_ok=True)
    pixels = noise(len(labels), 8, 8, 3)
    table = datasets.Dataset.from_dict(
        {"img": [Image.fromarray(image) for image in pixels], **columns, "label": labels}
    )
    table.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(path)
    return pixels


def test_a_parquet_folder_gives_its_parts_columns_and_names(tmp_path):
    pixels = write_parquet(
        tmp_path / "train-00000-of-00001.parquet", ["dog", "cat"], [1, 0, -1], domain=["b", "a", "b"]
    )
    write_parquet(tmp_path / "test-00000-of-00001.parquet", ["dog", "cat"], [0], domain=["a"])
    table = table_of(tmp_path)
    assert (table.classes, table.labels.tolist()) == (["dog", "cat"], [1, 0, -1, 0])
    assert (table.domain_names, table.domains.tolist()) == (["a", "b"], [1, 0, 1, 0])
    assert table.rows("test").tolist() == [3]
    assert np.array_equal(table.images.open(1), pixels[1])


def test_a_split_that_is_not_read_is_named(tmp_path, capsys):
    for split in ("train", "test", "extra"):
        write_parquet(tmp_path / f"data/{split}-00000-of-00001.parquet", ["dog", "cat"], [0, 1])
    assert len(table_of(tmp_path).labels) == 4
    assert "Leaving out the split 'extra' of" in capsys.readouterr().err


def test_svhns_extra_file_is_named(tmp_path, capsys):
    svhn(tmp_path)
    (tmp_path / "extra_32x32.mat").touch()
    table_of(tmp_path)
    assert "extra_32x32.mat" in capsys.readouterr().err


def test_further_sources_match_classes_by_name_and_lend_no_labels(tmp_path):
    write_parquet(tmp_path / "main" / "train.parquet", ["dog", "cat"], [0, 1])
    write_parquet(tmp_path / "other" / "train.parquet", ["cat", "dog"], [0, 0, 1])
    write_parquet(tmp_path / "strange" / "train.parquet", ["cat", "eel"], [0, 1])
    table = table_of(tmp_path / "main", val=str(tmp_path / "other"), unlabeled=str(tmp_path / "strange"))
    assert table.labels[table.rows("val")].tolist() == [1, 1, 0]
    assert table.labels[table.rows("unlabeled")].tolist() == [-1, -1]
    with pytest.raises(InputError, match="test images have classes that the training images lack: eel"):
        table_of(tmp_path / "main", test=str(tmp_path / "strange"))


def test_a_damaged_parquet_file_is_refused(tmp_path):
    (tmp_path / "train.parquet").write_bytes(b"not parquet")
    with pytest.raises(InputError, match="Cannot read the parquet files"):
        table_of(tmp_path)


def test_the_digits_are_balanced_and_no_two_domains_share_an_image():
    digits, turned = table_of("digits"), table_of("rotated-digits")
    assert np.bincount(digits.labels[digits.rows("train")]).tolist() == [400] * 10
    assert np.bincount(digits.labels[digits.rows("test")]).tolist() == [100] * 10
    assert turned.domain_names == ["0", "15", "30", "45", "60", "75"]
    assert len(turned.images) == len(set(digits.hashes)) == 5000
    assert ((turned.hashes == digits.hashes) == (turned.domains == 0)).all()


def test_columns_are_found_by_type_or_named(tmp_path):
    write_parquet(tmp_path / "a" / "train.parquet", ["dog", "cat"], [1, 0], place=["in", "out"], size=[10, 9])
    table = table_of(tmp_path / "a", columns={"label": "size", "domain": "Place"})
    assert (table.classes, table.labels.tolist(), table.domain_names) == (["9", "10"], [1, 0], ["in", "out"])
    with pytest.raises(InputError, match="Choose from: img, place, size, label"):
        table_of(tmp_path / "a", columns={"label": "kind"})
    table = datasets.Dataset.from_parquet(str(tmp_path / "a" / "train.parquet"))
    table.rename_columns({"img": "shot", "label": "pet"}).to_parquet(tmp_path / "b" / "train.parquet")
    assert table_of(tmp_path / "b").fingerprint == table_of(tmp_path / "a").fingerprint


def test_a_source_of_several_parts_is_no_validation_set():
    with pytest.raises(InputError, match="has no val split, but train and test"):
        table_of("digits", val="digits")
