import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

import lowland
from lowland.commands.sweep.plan import draw_settings
from lowland.data.images import Arrays
from lowland.data.sources.base import Categories, SourceSplit
from lowland.data.sources.digits import DIGITS, digits, made_from
from lowland.run.recipes import load_recipe
from tests.helpers import make_experiment, make_step
from tests.inputs import write_images, write_mnist


def originals():
    """The built-in digits' classes, by their pixels."""
    pairs = (zip(each.images.pixels, each.labels.indices, strict=True) for each in digits().values())
    return {image.tobytes(): label for split in pairs for image, label in split}


def test_rotated_mnist_has_each_digit_once_at_the_angle_of_its_domain(tmp_path):
    table = make_experiment("domaingen/rotated-mnist", f"data.source={write_mnist(tmp_path, 6)}").table
    files = {path: Image.open(path) for path in tmp_path.rglob("*.png")}
    assert np.bincount(table.domains).tolist() == [10] * 6
    for row in range(60):
        angle, ours = int(table.domain_names[table.domains[row]]), table.images.open(row).tobytes()
        (path,) = (
            path for path, image in files.items() if rotate(image, angle, InterpolationMode.BILINEAR).tobytes() == ours
        )
        assert files.pop(path)
        assert table.classes[table.labels[row]] == path.parent.name


def test_colored_mnist_has_the_published_noise():
    made, classes = made_from(digits(), "ColoredMNIST", "digits")["train"], originals()
    pixels, is_low = made.images.pixels, np.array(made.labels.texts()) == "under 5"
    colors = pixels.any((1, 2))
    assert colors.sum(0)[2] == 0
    assert (colors.sum(1) == 1).all()
    true_digits = np.array([classes[image.max(2).tobytes()] for image in pixels])
    assert ((true_digits < 5) != is_low).mean() == pytest.approx(0.25, abs=0.02)
    for name, flipped in (("+90%", 0.1), ("+80%", 0.2), ("-90%", 0.9)):
        own = np.array(made.domains.texts()) == name
        assert (colors[own, 1] != is_low[own]).mean() == pytest.approx(flipped, abs=0.03)


@pytest.mark.parametrize("name", ["RotatedMNIST", "ColoredMNIST"])
def test_a_copy_in_another_order_gives_the_same_set(name):
    test, order = digits()["test"], np.random.default_rng(0).permutation(1000)
    shuffled = SourceSplit(Arrays(test.images.pixels[order]), Categories(test.labels.indices[order], DIGITS))
    first, second = (made_from({"train": each}, name, "")["train"] for each in (test, shuffled))
    assert np.array_equal(first.images.pixels, second.images.pixels)
    assert first.labels.texts() == second.labels.texts()


def test_the_network_the_images_and_the_search_are_domainbeds(tmp_path):
    keys = "domaingen/rotated-mnist", f"data.source={write_mnist(tmp_path, 6)}", "method=erm"
    step, (batch,) = make_step(*keys, "batch_size=2", "data.test_domain=75")
    assert [type(layer) for layer in step.network.model[:3]] == [nn.Conv2d, nn.ReLU, nn.GroupNorm]
    assert step.network.size == 640 + 73_856 + 2 * 147_584 + 2 * (64 + 3 * 128) + 1_290
    images = make_experiment(*keys).table.images
    unchanged = {np.float32(np.float32(images.open(row)) / 255).tobytes() for row in range(60)}
    assert {image.numpy().tobytes() for image in torch.cat(batch.labeled)} <= unchanged

    draws = [draw_settings(load_recipe(*keys), draw, ()) for draw in range(1, 100)]
    rates, batches = ([draw[key] for draw in draws] for key in ("optimizer.lr", "batch_size"))
    assert 10**-4.5 <= min(rates) < 1e-4 < 1e-3 < max(rates) <= 10**-2.5
    assert 8 <= min(batches) < 256 < max(batches) <= 512
    assert {draw[key] for draw in draws for key in ("optimizer.weight_decay", "model.dropout")} == {0}


def test_a_run_on_a_made_set_is_evaluated_and_reported_under_its_name(cli, tmp_path):
    keys = f"data.source={write_mnist(tmp_path / 'mnist', 6)}", "method=erm", "steps=1", "batch_size=2", "workers=0"
    result = lowland.train("domaingen/colored-mnist", *keys, "data.test_domain=-90%", out=tmp_path / "run")
    assert cli("evaluate", result.path).out.startswith(f"test accuracy {result.accuracy:.2%}")
    assert cli("report", result.path, "--published").out.splitlines()[5].split() == [
        "ERM",
        "(published)",
        "DomainBed",
        "10.0",
    ]


def test_the_built_in_digits_are_not_taken_for_rotated_mnist():
    assert make_experiment("domaingen/digits").describe_data()["dataset"] == "rotated-digits"


def test_other_data_is_refused(refusal, tmp_path):
    def refused(source):
        return refusal("train", "domaingen/rotated-mnist", f"data.source={source}", "--out", tmp_path / "run")

    assert "are cat, dog. Name MNIST" in refused(write_images(tmp_path / "pets", ["cat", "dog"]))
    assert "28 by 28" in refused(write_images(tmp_path / "small", DIGITS))
    (write_mnist(tmp_path / "mnist") / "train/3/13.png").write_bytes(b"no image")
    assert "13.png" in refused(tmp_path / "mnist")
