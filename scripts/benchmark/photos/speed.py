"""Times whole commands of `ssl/photos`.

python -m scripts.benchmark.photos.speed cold LABELED HEAP    sorts a heap of CLASS-NAME.jpg, from an empty cache
python -m scripts.benchmark.photos.speed scale FOLDER         fits the head to made-up files, which it writes there
"""

import csv
import io
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from huggingface_hub.constants import HF_HOME
from PIL import Image

from lowland.models.embedding import FeatureStore
from lowland.run.experiment import draw_experiment
from lowland.run.recipes import load_recipe
from lowland.run.stages.backbone import embedder
from lowland.utils import hardware

CLASSES, LABELS = 10, 40
POOLS = {"all/few": 50_000, "all": 500_000}


def timed(name: str, *arguments: str | Path, out: Path = Path(os.devnull)) -> None:
    """Runs Python, and prints its seconds and its peak memory."""
    started = time.perf_counter()
    with out.open("w") as file:
        process = subprocess.Popen([sys.executable, *arguments], stdout=file, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {process.args!r}")
    print(f"{name}: {time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1e6:.1f} GB", flush=True)


def train(name: str, labeled: Path, unlabeled: Path, out: Path) -> None:
    timed(
        name,
        "-m",
        "lowland",
        "train",
        "ssl/photos",
        f"data.source={labeled}",
        f"data.unlabeled={unlabeled}",
        "--out",
        out,
    )


def cold(scratch: Path, labeled: Path, heap: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    run, table = scratch / "run", scratch / "table.csv"
    train("train", labeled, heap, run)
    timed("predict --sort", "-m", "lowland", "predict", run, heap, "--sort", scratch / "sorted", out=table)
    rows = csv.DictReader(table.read_text().splitlines())
    print(f"accuracy: {fmean(Path(row['path']).name.startswith(row['label'] + '-') for row in rows):.1%}")
    train("train, with all in the cache", labeled, heap, scratch / "again")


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
    recipes = [
        load_recipe("ssl/photos", f"data.source={folder}/labeled", f"data.unlabeled={folder / name}") for name in POOLS
    ]
    backbone, generator = embedder(recipes[0], channels=3), np.random.default_rng(0)
    centers = generator.standard_normal((CLASSES, backbone.linear.in_features), np.float32)
    store = FeatureStore(backbone, None, backbone.preprocessing).store
    for recipe in recipes:
        with patch("lowland.data.look_alikes.look_alikes", lambda _: np.array([[0], [1], [1.0]])):
            experiment = draw_experiment(recipe)
        for rows in np.array_split(experiment.head_pool, 20):
            labels = [int(Path(experiment.table.images.name(row)).stem[-1]) for row in rows]
            values = generator.standard_normal(centers[labels].shape, np.float32) + 0.3 * centers[labels]
            store.write(dict(zip(experiment.table.hashes[rows].tolist(), map(np.ndarray.tobytes, values), strict=True)))


def scale(scratch: Path, folder: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    if not (folder / "ready").exists():
        prepare(folder)
        (folder / "ready").touch()
        sys.exit("The files are ready. Give the same command again.")  # so that this process's memory does not count
    for name, count in POOLS.items():
        train(f"{count:,} images", folder / "labeled", folder / name, scratch / str(count))


if __name__ == "__main__":
    os.environ["HF_HOME"] = HF_HOME  # which would move with XDG_CACHE_HOME
    with TemporaryDirectory() as temporary:
        print(hardware.describe(hardware.best_device()))
        (cold if sys.argv[1] == "cold" else scale)(Path(temporary), *(Path(each).resolve() for each in sys.argv[2:]))
