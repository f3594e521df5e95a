"""Time to the first step, and peak memory, for folders of 10,000 and 100,000 JPEG files. For Linux.

Each folder is trained on twice: the second time, the check of its images is in the cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 128
RECIPE = ["ssl/digits", "steps=1", "data.labels=null", "method=erm", "data.image_size=32"]


def write_files(root: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for label in range(10):
        (root / str(label)).mkdir(parents=True)
        content = BytesIO()
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize((SIDE, SIDE)).save(content, "JPEG")
        for index in range(count // 10):
            (root / str(label) / f"{index}.jpg").write_bytes(content.getvalue())


def first_step(data: Path, out: Path) -> tuple[float, float]:
    """Seconds until the first step is logged, and the run's peak resident megabytes."""
    command = [sys.executable, "-m", "lowland", "train", *RECIPE, f"data.source={data}", f"--out={out}"]
    started = time.time()
    process = subprocess.Popen(
        command, env=os.environ | {"XDG_CACHE_HOME": str(data.parent)}, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return (out / "metrics.jsonl").stat().st_mtime - started, usage.ru_maxrss / 1000


def main() -> None:
    for count in (100, 10_000, 100_000):
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            write_files(root / "data", count)
            (first, peak), (again, _) = (first_step(root / "data", root / run) for run in ("first", "again"))
        decoded = count * SIDE * SIDE * 3 / 1e6
        print(f"{count:>7,} files ({decoded:,.0f} MB decoded): {first:.0f} s, again {again:.0f} s, peak {peak:,.0f} MB")


if __name__ == "__main__":
    main()
