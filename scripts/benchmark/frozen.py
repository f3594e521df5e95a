"""Times whole commands of `ssl/dinov2` once its features are stored.

python -m scripts.benchmark.frozen waits LABELED UNLABELED    on your folders, beside `import torch, timm`
python -m scripts.benchmark.frozen scale FOLDER               on up to a million made-up files, which it writes there
"""

import io
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from huggingface_hub.constants import HF_HOME
from PIL import Image

from lowland.data.images import UNKNOWN
from lowland.heads.graph import smoothed_features
from lowland.heads.linear import propagated_head
from lowland.models.embedding import FeatureStore
from lowland.run.experiment import draw_experiment
from lowland.run.recipes import load_recipe
from lowland.run.stages.backbone import first_backbone
from lowland.utils import hardware

ROUNDS, CLASSES, WIDTH, LABELS = 5, 10, 384, 40
POOLS = {"all/half/few": 50_000, "all/half": 500_000, "all": 1_000_000}
CENTERS = np.random.default_rng(0).standard_normal((CLASSES, WIDTH), np.float32)


def timed(*arguments: str | Path) -> tuple[float, float]:
    """Runs Python, and returns its seconds and its peak memory in GB."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {process.args!r}")
    return time.perf_counter() - started, usage.ru_maxrss / 1e6


def made_up_features(labels: np.ndarray) -> np.ndarray:
    return np.random.default_rng(len(labels)).standard_normal((len(labels), WIDTH), np.float32) + 0.3 * CENTERS[labels]


def waits(scratch: Path, labeled: str, unlabeled: str) -> None:
    train = (
        "-m",
        "lowland",
        "train",
        "ssl/dinov2",
        "model.fit_head=propagate",
        f"data.source={labeled}",
        f"data.unlabeled={unlabeled}",
        "--out",
    )
    timed(*train, scratch / "run")
    predict, images = ("-m", "lowland", "predict", scratch / "run"), sorted(Path(unlabeled).glob("*.*"))
    seconds: dict[str, list[float]] = {}
    for number in range(ROUNDS):
        commands: dict[str, tuple[str | Path, ...]] = {
            "import torch, timm": ("-c", "import torch, timm"),
            "train": (*train, scratch / str(number)),
            "predict, one image": (*predict, images[0]),
            "predict, all images": (*predict, labeled, unlabeled),
            "recipes": ("-m", "lowland", "recipes"),
        }
        for name, command in commands.items():
            seconds.setdefault(name, []).append(timed(*command)[0])
    for name, own in seconds.items():
        print(f"{name}: {median(own):.2f} s, {median(own) / median(seconds['import torch, timm']):.2f} times")

    truth, refits = torch.arange(5000) % CLASSES, []
    points = smoothed_features(features := torch.from_numpy(made_up_features(truth.numpy())), CLASSES)
    for count in range(LABELS, LABELS + ROUNDS):
        started = time.perf_counter()
        propagated_head(features, points, truth.where(torch.arange(len(truth)) < count, UNKNOWN), CLASSES)
        refits.append(time.perf_counter() - started)
    print(f"A refit to 5,000 made-up features after one more label: {median(refits):.2f} s")


def write_images(folder: Path, numbers: range) -> None:
    """Each file is named by its number, whose last digit is its class."""
    Image.new("L", (8, 8)).save(blank := io.BytesIO(), "PPM")
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        (folder / f"{number}.pgm").write_bytes(blank.getvalue()[:-64] + np.random.default_rng(number).bytes(64))


def prepare(folder: Path) -> None:
    """Writes the files, and stores for each pool its scans, made-up features, and that it has no near copies."""
    for label in range(CLASSES):
        write_images(folder / f"labeled/{label}", range(10**7 + label, 10**7 + LABELS, CLASSES))
    for (name, count), start in zip(POOLS.items(), [0, *POOLS.values()], strict=False):
        write_images(folder / name, range(start, count))
    for name in POOLS:
        recipe = load_recipe("ssl/dinov2", f"data.source={folder / 'labeled'}", f"data.unlabeled={folder / name}")
        with patch("lowland.data.look_alikes.look_alikes", lambda _: np.array([[0], [1], [1.0]])):
            experiment = draw_experiment(recipe)
    table = experiment.table
    backbone = first_backbone(experiment, hardware.best_device())
    features = FeatureStore(backbone, table.pixel_range, backbone.preprocessing)
    for rows in np.array_split(np.arange(len(table.hashes)), 100):
        values = made_up_features(np.array([int(Path(table.images.name(row)).stem[-1]) for row in rows]))
        features.store.write(dict(zip(table.hashes[rows].tolist(), map(np.ndarray.tobytes, values), strict=True)))


def scale(scratch: Path, folder: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    if not (folder / "ready").exists():
        prepare(folder)
        (folder / "ready").touch()
        sys.exit("The files are ready. Give the same command again.")  # so that this process's memory does not count
    for name, count in POOLS.items():
        sources = f"data.source={folder / 'labeled'}", f"data.unlabeled={folder / name}"
        seconds, memory = timed(
            "-m", "lowland", "train", "ssl/dinov2", "model.fit_head=propagate", *sources, "--out", scratch / str(count)
        )
        print(f"{count:,} images: {seconds:.0f} s, {memory:.1f} GB")


if __name__ == "__main__":
    os.environ["HF_HOME"] = HF_HOME  # which would move with XDG_CACHE_HOME
    with TemporaryDirectory() as temporary:
        print(hardware.describe(hardware.best_device()))
        if sys.argv[1] == "waits":
            waits(Path(temporary), *sys.argv[2:])
        else:
            scale(Path(temporary), Path(sys.argv[2]).resolve())
