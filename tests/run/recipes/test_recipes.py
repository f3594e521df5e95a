import re

import pytest
import torch
import yaml

from lowland.run.catalog import bundled
from lowland.run.folder.run_folder import recipe_text
from lowland.run.recipes import load_recipe, protocol_of
from lowland.utils.messages import InputError
from lowland.utils.yaml_text import dump, parse
from tests.helpers import make_step, snapshot
from tests.inputs import domain_folders, write_images, write_mnist
from tests.pretended_gpu import GPU


@pytest.mark.parametrize("name", bundled())
def test_a_bundled_recipe_loads_and_its_printed_form_is_the_same_recipe(name, tmp_path):
    recipe = load_recipe(name, "data.source=digits")
    usual = {"ssl": "fixmatch+iam", "domaingen": "sft"}[name.split("/")[0]]
    usual = "iam" if name.endswith(("-full", "/iam-cpu")) else usual
    usual = "remixmatch" if name in ("ssl/cifar10-fast", "ssl/cifar10-cpu") else usual
    assert recipe.settings.method.removesuffix("-s") == usual or re.search(
        "dinov2|photos|/clip|ermpp|usb|/images|student", name
    )
    (tmp_path / "copy.yaml").write_text(recipe_text(recipe.sections()))
    assert load_recipe(str(tmp_path / "copy.yaml")) == recipe


LARGE = re.compile(
    r"l14|b16|domainnet|vlcs|office|terra|resnet50|ermpp|stl10|(svhn|mnist|imagenet|iam-cifar10)-full|/(iam-)?cifar100"
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * bool(LARGE.search(name))) for name in bundled()]
)
def test_a_bundled_recipe_takes_a_step_on_stand_in_data(name, clip, backbone, gpu, tmp_path):
    """On a pretended GPU, with its own model and views, but with no download, and with few and small images."""
    domains = name.startswith("domaingen")
    source = write_images(tmp_path, domain_folders() if domains else ["cat", "dog"])
    settings = load_recipe(name, "data.source=digits").settings
    if settings.data.make:
        source = write_mnist(tmp_path / "mnist", count=30)
    size = max(settings.data.image_size // 4, 16)
    model = [clip[0] if settings.model.reads_names else "model.pretrained=false"]
    model += [backbone[0].replace("model.name", "model.second")] * bool(settings.model.second)
    small = ["batch_size=2", "data.unlabeled_ratio=1", "data.labels=null" if settings.data.make else "data.labels=4"]
    overrides = [f"data.source={source}", f"data.image_size={size}", *model, "compile=false", *small]
    step, (batch,) = make_step(name, *overrides, "precision=fp32", "steps=100", device=GPU)
    before = snapshot(step.network.model)
    step(batch, 0)
    assert not step.diverged()
    assert not any(torch.equal(before[key], weight) for key, weight in list(step.network.weights.items())[-2:])


def test_overrides_lie_over_the_file_and_the_file_over_its_base(tmp_path):
    (tmp_path / "parent.yaml").write_text("base: ssl/cifar10\noptimizer: {lr: 5e-5}\niam: {rho: 0.3}\n")
    (tmp_path / "child.yaml").write_bytes(b"\xef\xbb\xbfbase: parent.yaml\r\nsteps: 7\r\niam.beta: 2\r\n")
    recipe = load_recipe(str(tmp_path / "child.yaml"), "steps=9", "data.labels=null")
    assert (recipe.settings.steps, recipe.settings.data.labels, recipe.settings.optimizer.lr) == (9, None, 5e-5)
    assert (recipe.parts["iam"].rho, recipe.parts["iam"].beta, recipe.settings.optimizer.weight_decay) == (0.3, 2, 5e-4)


@pytest.mark.parametrize("name", ["75", "075", "no", "1e3x", "Real World", "a:b", "a #1", "2024.10", "1e3", ".50"])
def test_a_domains_name_is_text(name):
    assert load_recipe("domaingen/digits", f"data.test_domain={name}").settings.data.test_domain == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it_keeps_its_names_and_numbers(encoding, tmp_path):
    text = "base: domaingen/digits\r\ndata: {test_domain: [2024.10, Köln], group: 1.0}\r\noptimizer.lr: 1.0E-3\r\n"
    (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
    settings = load_recipe(str(tmp_path / "recipe.yaml")).settings
    assert (settings.data.test_domain, settings.data.group) == (["2024.10", "Köln"], "1.0")
    assert (settings.optimizer.lr, type(settings.optimizer.lr)) == (0.001, float)


@pytest.mark.parametrize(("batch_size", "subsample"), [(16, 8), (12, 6), (5, 5), (11, 1)])
def test_a_recipes_subsample_follows_the_batch(batch_size, subsample):
    recipe = load_recipe("ssl/images", "data.source=digits", f"batch_size={batch_size}")
    recipe.require_divisible(1)
    assert recipe.parts["iam"].subsample == subsample


def test_what_we_write_reads_the_same_in_any_yaml_reader():
    content = {
        "numbers": [5e-5, 1e20, 3, 0.5],
        "text": ["5e-5", "no", "075", "75", "null", "", "é"],
        "other": [None, True],
    }
    assert parse(dump(content), "") == yaml.safe_load(dump(content)) == content


def test_parts_come_in_any_order_and_imply_others():
    one, other = (load_recipe("ssl/digits", f"method={method}") for method in ("sft+iam", "erm+sam+iam+sft"))
    assert list(one.parts) == ["erm", "sam", "iam", "sft"]
    assert protocol_of(one) == protocol_of(other)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stepz=3", "Unknown key 'stepz'. Did you mean 'steps'?"),
        ("data.lables=3", "Did you mean 'data.labels'?"),
        ("lr=0.1", "Did you mean 'optimizer.lr'?"),
        ("fixmach.threshold=0.5", "Did you mean 'fixmatch.threshold'?"),
        ("data.test_domain=a", "Unknown key 'data.test_domain'"),
        ("steps=many", "steps must be a whole number, but is 'many'."),
        ("steps=true", "steps must be a whole number"),
        ("batch_size=0", "batch_size must be greater than 0, but is 0."),
        ("iam.rho=-1", "iam.rho must be 'auto', or greater than or equal to 0"),
        ("precision=fp8", "precision must be 'auto', 'fp32', 'bf16', 'fp16' or 'int8', but is 'fp8'."),
        ("data.val=1.5", "data.val must be less than 1"),
        ("data.labels=few", "data.labels must be a count, a list of indices, or a file"),
        ("model=resnet18", "model is a section, not a value. Set one of its keys: model.name"),
        ("steps", "Write KEY=VALUE"),
        ("task=sl", "Did you mean 'ssl'?"),
        ("method=fixmach", "Unknown method part 'fixmach'. Did you mean 'fixmatch'?"),
        ("method=erm+fixmatch", "one objective"),
        ("method=sam+iam-s", "one rule"),
        ("sam.rho=0.1", "sam.rho would do nothing, because method=fixmatch+iam has no sam"),
        ("method=iam+iam-s iam.rho=0.2", "share one δ"),
        ("method=simclr+sft", "a self-supervised objective has none"),
        ("method=simclr label_smoothing=0.1", "trains on no labels"),
        ("method=simclr track_curvature=true", "track_curvature has no meaning"),
        ("method=coral", "compares domains, and task=ssl has none"),
        ("method=fixmatch+sde", "sde needs a loss for each image"),
        ("method=ivon perturbation=local", "Set perturbation=shared"),
        ("method=vgd vgd.degrees=2", "greater than 2"),
        ("method=fixmatch+sft sft.train_on=one", "Set sft.train_on=all"),
    ],
)
def test_a_bad_override_gets_its_cause_and_fix(overrides, message):
    with pytest.raises(InputError) as refusal:
        load_recipe("ssl/digits", *overrides.split()).require_no_objection()
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"base: ssl/digits\nsteps: 1\nsteps: 2", "line 3: cannot read this YAML: 'steps' is set twice"),
        (b"base: ssl/digits\nsteps: [1", "cannot read this YAML"),
        (b"base: ssl/digits\nsam: {roh: 1}", "Did you mean 'sam.rho'?"),
        (b"base: ssl/digit", "Did you mean 'ssl/digits'?"),
        (b"base: recipe.yaml", "is its own base"),
        (b"steps: 1", "names no task"),
        (b"task: ssl", "needs data.source"),
        (b"base: ssl/digits\nsteps: '600'", "steps must be a whole number, but is '600'"),
        (b"base: ssl/digits\ndata:\n\tlabels: 4", "line 3: cannot read this YAML: found character '\\t'"),
        (b"a: &x [1, 1]\nb: [*x, *x]", "line 2: cannot read this YAML: aliases are not read"),
        pytest.param(b"a: " + b"[" * 5000, "nested over 32 levels", id="deep"),
        pytest.param(b"a." * 400 + b"a: 1", "nested over 32 levels", id="dotted"),
        pytest.param(b"#" * 8_000_001, "over the limit of 8,000,000 bytes", id="large"),
        (b"base: ssl/images", "needs data.source"),
        (b"base: domaingen/images", "needs data.source"),
        (b"steps: !!int 1e3", "cannot read this YAML"),
        (b"- a list", "must hold keys and values"),
        (b"format: 99\nbase: ssl/digits", "Upgrade Lowland"),
        (b"base: \xff\xfe\xfd", "not text in UTF-8"),
        (b"base: !!python/object/apply:os.getcwd []", "cannot read this YAML"),
    ],
)
def test_a_bad_file_gets_its_cause_and_fix(content, message, tmp_path):
    (tmp_path / "recipe.yaml").write_bytes(content)
    with pytest.raises(InputError) as refusal:
        load_recipe(str(tmp_path / "recipe.yaml"))
    assert message in str(refusal.value)


def test_no_break_spaces_separate_as_spaces_do_and_stay_inside_a_name(tmp_path):
    text = "base: ssl/digits\ndata:\n  labels: 30 # few\n  source: /my photos\n"
    (tmp_path / "recipe.yaml").write_text(text.replace(" ", "\xa0"), "utf-8")
    data = load_recipe(str(tmp_path / "recipe.yaml")).settings.data
    assert (data.labels, data.source) == (30, "/my\xa0photos")


@pytest.mark.parametrize(
    "words",
    [
        ("train", "ssl/digits", "steps=1", "data.source=digits"),
        ("train", "ssl/digits", "steps=1", "data.unlabeled=[digits]"),
        ("sweep", "ssl/digits", "steps=1", "data.source=digits", "--dry-run"),
    ],
)
def test_a_known_name_that_is_also_a_folder_is_refused(words, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits").mkdir()
    assert "write ./digits" in refusal(*words)
    assert load_recipe("ssl/digits").settings.data.source == "digits"
    assert load_recipe("ssl/digits", "data.source=./digits").settings.data.source == str(tmp_path / "digits")
