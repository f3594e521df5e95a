import shutil

import pytest
from PIL import Image

from tests.inputs import write_images

SMALL = ("model.name=cnn-4", "model.pretrained=false", "data.image_size=16")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", ["train/cat", "train/dog"], count=5)
    write_images(tmp_path / "photos", ["test/cat", "test/dog"], count=2, seed=1)
    return tmp_path / "photos"


def test_it_counts_names_duplicates_and_draws_samples(cli, photos):
    Image.open(photos / "train/dog/003.png").save(photos / "test/dog/again.bmp")
    printed = " ".join(cli("check", "ssl/images", *SMALL, "data.source=photos", "data.labels=4").out.split())
    assert "class labeled unlabeled test cat 2 3 2 dog 2 2 3 (all) 4 5 5" in printed
    assert f"held-out image: 1 {photos}/train/dog/003.png and {photos}/test/dog/again.bmp" in printed
    assert Image.open("runs/ssl-images/samples.png").width > 500


def test_it_names_every_unreadable_file_and_fails(cli, photos):
    for index in range(8):
        (photos / f"train/cat/bad{index}.jpg").touch()
    arguments = ("check", "ssl/images", *SMALL, "data.source=photos")
    assert cli(*arguments, code=2).out.count("/bad") == 8
    assert cli(*arguments, "data.skip_unreadable=true").out.count("/bad") == 8


def test_it_counts_each_domain(cli, photos):
    shutil.move(photos / "train", photos / "indoors"), shutil.move(photos / "test", photos / "outdoors")
    printed = cli("check", "domaingen/images", *SMALL, "data.source=photos", "data.val=0.3").out
    assert "class indoors outdoors cat 5 2 dog 5 2 (all) 10 4" in " ".join(printed.split())


def test_it_names_an_image_with_two_labels_and_the_files_that_are_left_out(cli, photos):
    shutil.copy(photos / "train/cat/001.png", photos / "train/dog/again.png")
    (photos / "notes.doc").touch()
    printed = " ".join(cli("check", "ssl/images", *SMALL, "data.source=photos").out.split())
    assert f"another label: 1 {photos}/train/dog/again.png and {photos}/train/cat/001.png" in printed
    assert f"no images: 1 {photos}/notes.doc" in printed
