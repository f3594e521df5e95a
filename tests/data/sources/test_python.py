"""Data sets and models that are passed in Python."""

import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import lowland
from tests.helpers import TINY, log_of, plain_net, same_bits, snapshot, weights_of
from tests.inputs import domain_folders, write_images

CLASSES = ["cat", "dog", "emu"]
QUICK = [key for key in TINY if not key.startswith("model.name")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pets")
    for seed, name in enumerate(("labeled", "rest", "test")):
        write_images(root / name, CLASSES, seed=seed)
    return root


def as_table(folder):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=CLASSES))
    images, labels = zip(*ImageFolder(folder), strict=True)
    return datasets.Dataset.from_dict({"image": images, "label": labels}, features)


FORMS = {
    "PIL": ImageFolder,
    "tensors": lambda folder: Subset(ImageFolder(folder, transforms.ToTensor()), range(18)),
    "arrays": lambda folder: [(np.array(image), CLASSES[label]) for image, label in ImageFolder(folder)],
    "paths": lambda folder: [(path, path.parent.name) for path in sorted(folder.rglob("*.png"))],
    "Hugging Face": lambda folder: as_table(folder).select(range(17, -1, -1)).select(range(17, -1, -1)),
    "Hugging Face for torch": lambda folder: as_table(folder).with_format("torch"),
}


@pytest.fixture(scope="module")
def from_folders(root, backbone):
    keys = {"data.source": root / "labeled", "data": {"unlabeled": root / "rest"}, "steps": 3, "method": "fixmatch"}
    return lowland.train("ssl/dinov2", keys, *backbone, out=root / "run")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_set_trains_and_scores_as_its_folder(form, root, from_folders, backbone, tmp_path):
    labeled, rest, test = (FORMS[form](root / name) for name in ("labeled", "rest", "test"))
    keys = {"steps": 3, "method": "fixmatch"}
    result = lowland.train("ssl/dinov2", keys, *backbone, labeled=labeled, unlabeled=rest, out=tmp_path)
    assert (result.path, lowland.load(tmp_path).classes) == (tmp_path, CLASSES)
    assert result.history == [{k: v for k, v in line.items() if k != "format"} for line in log_of(tmp_path, True)]
    torch.testing.assert_close(weights_of(tmp_path), weights_of(from_folders.path), atol=1e-3, rtol=1e-3)
    scored = lowland.evaluate(tmp_path, test)
    assert (scored.accuracy, scored.class_accuracy, scored.path) == (1, dict.fromkeys(CLASSES, 1), tmp_path)


def test_features_are_what_the_head_takes(root, from_folders):
    model, paths = lowland.load(from_folders.path), sorted((root / "test").rglob("*.png"))
    expected = model._model.forward_head(
        model._model.forward_features((model.prepare(paths) - model._mean) / model._std), pre_logits=True
    )
    torch.testing.assert_close(model.features(paths), expected)
    assert (model.features([]).shape, model.features(Image.open(paths[0])).shape) == ((0, 64), (1, 64))


def test_a_module_is_copied_gets_a_head_and_is_code_to_another_process(root, tmp_path):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(3, 7, 3)

        def forward(self, images):
            return self.layer(images).mean((2, 3))

    module, pets = Encoder(), ImageFolder(root / "labeled")
    before, keys = snapshot(module), ("ssl/images", *QUICK, "model.pretrained=false", "iam.subsample=1")
    arguments = {"labeled": pets, "unlabeled": [image for image, _ in pets], "model": module}
    result = lowland.train(*keys, **arguments, out=tmp_path / "one")
    assert same_bits(before, snapshot(module))
    assert lowland.train(*keys, **arguments, out=tmp_path / "one") == result
    assert lowland.load(result.path).features([pets[0][0]]).shape == (1, 7)
    with pytest.raises(ValueError, match="holds a run of another recipe"):
        lowland.train(*keys, **arguments | {"model": Encoder()}, out=tmp_path / "one")
    program = f"from lowland.commands.cli import main; a = ['predict', '{result.path}', '{root}/test/emu']\n"
    program += "print(main(a), main([*a, '--trust-code']))"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (printed.stdout.count(",emu,"), printed.stdout[-4:], "model.pkl" in printed.stderr) == (6, "2 0\n", True)


def test_a_module_that_is_frozen_already_trains_its_head(root, tmp_path):
    module, pets = plain_net(3, 3).requires_grad_(False), ImageFolder(root / "labeled", transforms.ToTensor())
    lowland.train("ssl/dinov2", "data.image_size=8", labeled=pets, model=module, out=tmp_path)
    assert [label for label, _ in lowland.load(tmp_path).predict([pets[0][0], pets[17][0]])] == ["cat", "emu"]


def test_triples_name_their_domain(backbone, tmp_path):
    paths = sorted(write_images(tmp_path / "sites", domain_folders()).rglob("*.png"))
    sites = [(path, path.parent.name, path.parts[-3]) for path in paths]
    result = lowland.train(
        "domaingen/dinov2", *backbone, {"data.test_domain": "art"}, labeled=sites, out=tmp_path / "a"
    )
    assert result.history == [{"step": 0, "accuracy/test/art": 1}]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (lambda root: ImageFolder(root, transforms.RandomCrop(8)), "changes its images at random"),
        (lambda root: TensorDataset(torch.randn(4, 3, 8, 8), torch.arange(4)), "Drop Normalize"),
        (lambda root: TensorDataset(torch.rand(4, 8, 8, 3), torch.arange(4)), r"is \[C, H, W\]"),
        (lambda root: TensorDataset(torch.rand(4, 3, 8, 8), torch.eye(4)), "one name or one whole number"),
        (lambda root: torch.utils.data.DataLoader(ImageFolder(root)), "unlike this DataLoader"),
        (lambda root: datasets.DatasetDict(train=as_table(root)), "one split of"),
        (lambda root: [(np.zeros((3, 8, 8), np.uint8), 0)], r"or \[H, W, C\]"),
        (lambda root: [{"image": None}], "not a dict"),
        (lambda root: [], "is empty"),
    ],
)
def test_a_data_set_that_cannot_be_meant_is_refused(dataset, message, root, backbone, tmp_path):
    with pytest.raises(ValueError, match=message):
        lowland.train("ssl/dinov2", *backbone, labeled=dataset(root / "labeled"), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
