"""Runs each page's commands in their order, in an empty folder, at a small size and on stand-in data.

What each prints is held against its arguments and against the files that it has left.
"""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

import lowland
from lowland.commands.cli import _parse
from lowland.run.recipes import load_recipe
from lowland.run.recipes.keys import keys_with, parse_value, split_overrides
from lowland.run.recipes.naming import home_of, run_path
from lowland.utils.settings import Role
from tests.helpers import PAGES, ROOT, plain_net, rows_of, slow_but
from tests.inputs import domain_folders, write_files, write_images, write_manifest, write_mnist

CLASSES = ("cat", "dog")
SMALL = {
    "steps": 2,
    "batch_size": 2,
    "precision": "fp32",
    "compile": "false",
    "workers": 0,
    "data.unlabeled_ratio": 1,
    "data.image_size": 16,
    "model.pretrained": "false",
}
BY_RECIPE = ("model.name", "data.source", "data.labels", "iam.subsample")
SMALLER_OPTIONS = {"--seeds": ["--seeds", "1"], "--search": ["--search", "2"], "--nproc": [], "--jobs": []}
SMALL_MEASURE = ["--images", "2", "--probes", "2"]


def commands_of(page):
    text = page.read_text("utf-8").replace("\\\n", " ")
    return [shlex.split(line) for line in re.findall(r"^(?:lowland|scripts/run) (\w[^#>\n]*)", text, re.MULTILINE)]


def shrunk(words, data, backbone, clip):
    """Processes and Slurm have tests of their own, so here their options are only parsed."""
    arguments = _parse(words)
    for option, smaller in SMALLER_OPTIONS.items():
        if option in words and "runs/four" not in words:  # a soup needs several
            words[words.index(option) : words.index(option) + 2] = smaller
    if "--slurm" in words:
        words = [*words[: words.index("--slurm")], "--dry-run"]
    if words[0] == "measure":
        return words + SMALL_MEASURE
    if "--curves" in words:  # a run of two steps has one point
        return words[: words.index("--curves")] + words[words.index("--curves") + 2 :]
    if words[0] == "distill":
        return [*words, "model.name=test_resnet", *(f"{key}={value}" for key, value in SMALL.items())]
    if words[0] == "label":
        return [*words, f"model.name={clip}", f"model.second={backbone}", "data.image_size=16"]
    if "recipe" not in arguments or Path(arguments.recipe).is_dir():
        return words

    given = split_overrides(arguments.overrides)
    recipe = load_recipe(arguments.recipe, "data.source=digits").settings
    name = given.get("model.name", recipe.model.name)
    small = SMALL | {"model.name": "test_vit" if "vit" in name else "test_resnet" if "resnet" in name else "cnn-1"}
    if "runs/four" in words:  # and they need one start
        small |= {"model.name": backbone, "model.pretrained": "true"}
    if recipe.model.frozen:
        small |= {
            "steps": 2 if recipe.steps or "steps" in given else 0,
            "model.name": backbone,
            "model.pretrained": "true",
        }
    if recipe.model.reads_names:
        small |= {"model.name": clip, "model.pretrained": "true"}
    if recipe.model.second:
        small["model.second"] = backbone
    if not Path(given.get("data.source", "none")).exists():
        small["data.source"] = data / ("mnist" if recipe.data.make else recipe.task)
    if parse_value("data.labels", given.get("data.labels", str(recipe.data.labels or "null")).split(",")[0]):
        small["data.labels"] = 4
    if "data.classes" in given:
        small["data.classes"] = f"[{','.join(CLASSES)}]"
    if "data.imbalance" in given:
        small |= {"data.imbalance": 2, "data.unlabeled_largest": 2}
    if recipe.task == "domaingen":
        small["data.test_domain"] = {None: "sketch", "RotatedMNIST": 75, "ColoredMNIST": "-90%"}[recipe.data.make]
    if "iam" in given.get("method", recipe.method):
        small["iam.subsample"] = 1
    # What a command sets must be valid, also where it is then replaced.
    for key in given.keys() & small.keys() - {"iam.subsample"}:
        for text in given[key].split(",") if words[0] == "sweep" else [given[key]]:
            load_recipe(
                arguments.recipe, "data.source=digits", *["data.imbalance=2"] * ("largest" in key), f"{key}={text}"
            )
    return words + [f"{key}={value}" for key, value in small.items()]


def results_in(*folders):
    results = [json.loads(path.read_text()) for folder in folders for path in folder.rglob("result.json")]
    assert results
    return results


def check_table(out, results, holds_accuracy=True):
    """Each method has a row, whose first figure is the accuracy of one of its runs."""
    rows = [re.sub(r"[|&\\]", " ", line).lower().split() for line in out.splitlines()]
    for method in {result["method"] for result in results}:
        figures = [
            next(word for word in row if re.fullmatch(r"-?\d[\d.]*", word)) for row in rows if row[:1] == [method]
        ]
        accuracies = {f"{100 * result['accuracy']:.1f}" for result in results if result["method"] == method}
        assert figures
        assert set(figures) <= accuracies or not holds_accuracy


def check_train(arguments, out):
    recipe = load_recipe(arguments.recipe, *arguments.overrides)
    folder = arguments.out or home_of(arguments.recipe) / run_path(recipe, split_overrides(arguments.overrides))
    (result,) = results_in(folder)
    if recipe.settings.data.classes:
        assert "The accuracy is unknown" in out
        return
    folds = result.get("cross_validation", {})
    score = (
        f"test accuracy {result['accuracy']:.2%}, " if result["class_accuracy"] else f"accuracy {folds['accuracy']:.1%}"
    )
    assert out.startswith((f"{recipe.settings.method}: ", "The fitted head: "))
    assert score in out


def check_suggest(arguments, out):
    assert len({row["path"] for row in rows_of(out) if Path(row["path"]).is_file()}) == arguments.count


def check_sweep(arguments, out):
    methods = split_overrides(arguments.overrides).get("method", "").split(",")
    if arguments.dry_run:
        runs, finished, left = map(
            int, re.fullmatch(r"(\d+) runs in .*: (\d+) finished, (\d+) to go, .*\n", out).groups()
        )
        assert runs == finished + left >= len(methods) * arguments.search
        return
    results = results_in(arguments.out or home_of(arguments.recipe))
    assert {result["method"] for result in results} >= set(filter(None, methods))
    check_table(out, results, holds_accuracy=arguments.seeds == 1)


def check_report(arguments, out):
    metrics = arguments.metrics.split(",")
    out = re.sub(r"\\textbf{(.*?)}|\*\*(.*?)\*\*", r"\1\2", out)
    assert all(metric in out.lower() for metric in metrics)
    assert ("\\begin{tabular}" in out, "| --" in out) == ("latex" in arguments.form, arguments.form == "markdown")
    check_table(out, results_in(*arguments.folders), metrics[0] == "accuracy" and arguments.rule == "source")


def check_soup(arguments, out):
    (result,) = results_in(arguments.out)
    assert f"test accuracy {result['accuracy']:.2%}" in out
    assert "soup" in result["selection"]


def check_check(arguments, out):
    assert all(re.search(rf"^{name} +[1-9]", out, re.MULTILINE) for name in (*CLASSES, r"\(all\)"))
    assert Path(out.split()[-1]).read_bytes().startswith(b"\x89PNG")


def check_evaluate(arguments, out):
    (result,), given = results_in(arguments.run), split_overrides(arguments.overrides)
    role, expected = "test", result["accuracy"]
    if "data.test" in given:
        paths = sorted(Path(given["data.test"]).rglob("*.png"))
        guesses = lowland.load(arguments.run).predict(paths)
        expected = sum(label == path.parent.name for path, (label, _) in zip(paths, guesses, strict=True)) / len(paths)
    elif expected is None:
        role, expected = "cross-validated", result["cross_validation"]["accuracy"]
    figure = f"accuracy {expected:.2%}" if role == "test" else f" {expected:.1%} (95%"
    assert (out.startswith(role), figure in out) == (True, True)
    assert not arguments.page or figure in arguments.page.read_text()


def check_predict(arguments, out):
    paths = sorted(path for folder in arguments.places for path in folder.rglob("*.png"))
    rows = rows_of(out)[:: min(arguments.top, len(CLASSES))]
    guesses = lowland.load(arguments.run).predict(paths)
    assert [Path(row["path"]) for row in rows] == paths
    for row, (label, _) in zip(rows, guesses, strict=True):
        assert row["label"] == label or (arguments.accuracy and not row["label"])


def check_export(arguments, out):
    written = (
        [arguments.out] if arguments.format == "onnx" else set(arguments.out.iterdir()) - {arguments.out / "README.md"}
    )
    assert out.startswith(f"{arguments.out}: {sum(path.stat().st_size for path in written) / 1e6:.3g} MB")


def check_distill(arguments, out):
    assert lowland.load(arguments.out).classes == lowland.load(arguments.run).classes
    assert out.startswith("erm: ")


def check_label(arguments, out):
    assert re.match(r"http://127.0.0.1:\d+/\?token=", out)
    answers = [{"path": path, "label": path.parent.name} for path in sorted(Path("photos/labeled").rglob("*.png"))]
    write_manifest(arguments.out, answers)  # for the commands that follow


def check_measure(arguments, out):
    folders = [path.parent for run in arguments.words for path in Path(run).rglob("result.json")]
    wanted = set((arguments.only or "local_inconsistency,hessian_top").split(","))
    for folder in folders:
        assert str(folder) in out
        assert json.loads((folder / "measures.json").read_text()).keys() >= wanted
    assert folders
    assert not arguments.pictures or any(arguments.pictures.glob("surface*.png"))


CHECKS = {name.removeprefix("check_"): check for name, check in list(globals().items()) if name.startswith("check_")}


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def check_the_exports(page, capsys):
    """Each example gives the model's own answer, for a plain, a transparent and a deep image."""
    pixels = np.random.default_rng(0).integers(0, 256, (20, 24, 4), np.uint8)
    pixels[..., 3], model = 255 * (pixels[..., 3] > 100), lowland.load("runs/photos")
    for values in (pixels[..., :3], pixels, pixels[..., 0].astype(np.uint16) * 257):
        Image.fromarray(values).save("cat.jpg", "PNG")
        for code in blocks_of(page):
            exec(code, names := {})
            assert capsys.readouterr().out == f"{model.predict('cat.jpg')[0].label}\n"
            confidence = names.get("confidence") or names["logits"].softmax(1).max().item()
            assert confidence == pytest.approx(model.predict("cat.jpg")[0].confidence, abs=2e-4)


def test_the_python_page_works(backbone, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, small = lowland.train, {"ssl/digits": ["steps=2"], "ssl/dinov2": backbone}
    monkeypatch.setattr(lowland, "train", lambda recipe, *keys, **rest: train(recipe, *keys, *small[recipe], **rest))
    pairs = [(path, path.parent.name) for path in sorted(write_images(Path("photos"), CLASSES).rglob("*.png"))]
    shutil.copy(pairs[0][0], "seven.png"), shutil.copy(pairs[-1][0], "two.png")
    names = {"dataset": pairs[::2], "rest": [path for path, _ in pairs[1::4]], "test_set": pairs[3::4]}
    first, second, embeddings = blocks_of(ROOT / "docs/python.md")
    exec(first + second, names)
    guesses = [
        f"{label} {confidence}" for label, confidence in lowland.load("runs/a").predict(["seven.png", "two.png"])
    ]
    assert capsys.readouterr().out.splitlines() == [str(results_in(Path("runs/a"))[0]["accuracy"]), *guesses, "1.0"]
    assert (len(names["picks"]), names["exported"].path.is_file()) == (2, True)
    truth = torch.arange(40) % 2
    exec(
        embeddings,
        own := names
        | {
            "features": torch.eye(2)[truth] + torch.rand(40, 2) / 9,
            "few_labels": truth.where(torch.arange(40) < 6, -1),
        },
    )
    assert own["guesses"].tolist() == truth.tolist()


def test_the_page_for_ones_own_loop_works():
    """Lightning and transformers are no dependencies, so their examples are left out."""
    images, labels, model = torch.rand(4, 1, 8, 8), torch.arange(4), plain_net(10, 1)
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "unlabeled_loader": [images]}
    names |= {"labeled_loader": [(images, labels)], "loaders_by_domain": [[(images, labels)]] * 2}
    first_loss, (iam, sft, _, _, pieces) = cross_entropy(model(images), labels), blocks_of(ROOT / "docs/own-loop.md")
    exec(iam + sft + pieces, names)
    assert names["loss"] > first_loss > cross_entropy(model(images), labels)
    torch.testing.assert_close(names["refiner_loss"], cross_entropy(names["refiner"](images), names["soft"]))


QUICK_PAGES = [page for page in PAGES if page.stem != "results"]


@pytest.mark.parametrize("page", slow_but(filter(commands_of, PAGES), *QUICK_PAGES), ids=lambda page: page.stem)
def test_a_pages_commands_work(page, backbone, clip, cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_parts", raising=False)  # other tests have a module of that name
    write_files(page, tmp_path)
    monkeypatch.setattr("lowland.commands.sweep.estimate.TIMED_SECONDS", 0)
    monkeypatch.setattr("werkzeug.serving.BaseWSGIServer.serve_forever", lambda _: None)
    for limit in ("LEAST_AGREEMENT", "LEAST_OF_A_CLASS"):  # an untrained model's logits nearly tie
        monkeypatch.setattr(f"lowland.commands.export.trial.{limit}", 0)
    # Folders keep the names that the page gives them.
    unnamed = {Role.COMPUTE: [*SMALL, *BY_RECIPE]}
    monkeypatch.setattr("lowland.run.recipes.naming.keys_with", lambda role: keys_with(role) + unnamed.get(role, []))
    data = tmp_path / "stand-ins"
    write_images(data / "ssl", [f"{part}/{name}" for part in ("train", "test") for name in CLASSES])
    write_images(data / "domaingen", domain_folders())
    write_mnist(data / "mnist")
    write_images(Path("sites"), domain_folders())
    for seed, folder in enumerate(("labeled", "rest", "new", "later")):
        write_images(Path("photos", folder), CLASSES, seed=seed)
    shutil.copytree("photos/rest/cat", "photos/heap")
    for words in commands_of(page):
        words = shrunk(words, data, *(model[0].removeprefix("model.name=") for model in (backbone, clip)))
        CHECKS[words[0]](_parse(words), cli(*words).out)
    sys.modules.pop("my_parts", None)
    if page.stem == "using-a-model":
        check_the_exports(page, capsys)
