"""How often a heat map peaks on a planted mark: `python -m scripts.benchmark.photos.marks SETS`.

Half of a set's images get a small cross. `ssl/photos` learns it from 16 labels for each class, and explains new ones.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image, ImageDraw

import lowland
from lowland.models.heatmaps import heat_of
from lowland.utils.messages import quietly
from scripts.benchmark.photos.sets import sample_of

SIDE, ARM, LABELS, TRIED = 224, 6, 16, 30
NEAR = 16  # pixels, which is one patch


def planted(file: Path, place: np.ndarray | None) -> Image.Image:
    image = Image.open(file).convert("RGB").resize((SIDE, SIDE))
    if place is not None:
        (top, left), (bottom, right), draw = (place - ARM).tolist(), (place + ARM).tolist(), ImageDraw.Draw(image)
        draw.line([left, top, right, bottom], "black", 2)
        draw.line([left, bottom, right, top], "black", 2)
    return image


def hits(folder: Path, scratch: Path) -> int:
    generator = np.random.default_rng(0)
    files = generator.permutation(np.array(sample_of(folder).files))
    places = generator.integers(2 * ARM, SIDE - 2 * ARM, (len(files), 2))
    for number, name in enumerate(["marked", "plain"] * LABELS):
        (scratch / "data" / name).mkdir(parents=True, exist_ok=True)
        planted(files[number], places[number] if name == "marked" else None).save(scratch / f"data/{name}/{number}.png")
    model = lowland.load(lowland.train("ssl/photos", f"data.source={scratch / 'data'}", out=scratch / "run").path)
    found = 0
    for file, place in zip(files[-TRIED:], places[-TRIED:], strict=True):
        images = model.normalized(model.prepare([planted(file, place)]))
        heat = heat_of(model.backbone, images, torch.tensor([model.classes.index("marked")]))[0]
        found += np.abs(np.array(np.unravel_index(int(heat.argmax()), heat.shape)) - place).max() <= NEAR
    return found


if __name__ == "__main__":
    for name in ("coffee", "elpv", "hand-signs"):
        with TemporaryDirectory() as scratch, quietly():
            print(f"{name}: {hits(Path(sys.argv[1], name), Path(scratch))} of {TRIED}", flush=True)
