"""How well near copies are found: `python -m scripts.studies.near_copies FOLDER [--images N] [--picture FILE]`.

It takes N of the folder's images at random, and adds altered copies of some. The picture shows the groups that it
finds among the images as they were, so that you can judge which of them are wrong.
"""

import argparse
import io
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from lowland.data.images import UNKNOWN, Rows, Scanned, scan_image, stacked_thumbnails
from lowland.data.origins import Traces, origins_of

Random = np.random.Generator
COPIES_OF_EACH_KIND, GROUPS_SHOWN, SHOWN_OF_A_GROUP, SIDE = 60, 60, 3, 80


def compressed(image: Image.Image, random: Random, lowest: int = 40) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=int(random.integers(lowest, 91)))
    return Image.open(file)


def resized(image: Image.Image, random: Random) -> Image.Image:
    scale = random.uniform(0.5 if min(image.size) > 64 else 0.75, 0.9)
    return image.resize((round(scale * image.width), round(scale * image.height)))


def cropped(image: Image.Image, random: Random, least: float = 0.8) -> Image.Image:
    size = random.uniform(least, 0.97, 2)
    corner = random.uniform(0, 1 - size)
    return image.crop(tuple(np.array([corner, corner + size]).ravel() * np.tile(image.size, 2)))


def mirrored(image: Image.Image, random: Random) -> Image.Image:
    return compressed(ImageOps.mirror(image), random, 90)


def turned(image: Image.Image, random: Random) -> Image.Image:
    return compressed(image.rotate(90 * int(random.integers(1, 4)), expand=True), random, 90)


def tilted(image: Image.Image, random: Random) -> Image.Image:
    """Also zooms in, and changes the brightness, as an augmented export does."""
    rim = random.uniform(0, 0.075)
    image = image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR)
    image = image.crop(tuple(np.array([rim, rim, 1 - rim, 1 - rim]) * np.tile(image.size, 2)))
    return ImageEnhance.Brightness(image).enhance(random.uniform(0.85, 1.15))


def burst(image: Image.Image, random: Random) -> Image.Image:
    pixels = np.asarray(cropped(image, random, 0.92))
    noisy = (pixels + random.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8)
    return compressed(Image.fromarray(noisy), random, 85)


KINDS = [
    resized,
    compressed,
    cropped,
    mirrored,
    turned,
    tilted,
    burst,
]


def origins(scans: list[Scanned]) -> Rows:
    likeness, thumbnails = np.array([each.likeness for each in scans]), [each.thumbnail for each in scans]
    return origins_of(Traces(likeness, [()] * len(scans), stacked_thumbnails(thumbnails), np.full(len(scans), UNKNOWN)))


def draw(groups: list[list[Path]], path: Path) -> None:
    cell, columns = SIDE * SHOWN_OF_A_GROUP + SIDE // 4, 6
    sheet = Image.new("RGB", (columns * cell, GROUPS_SHOWN // columns * SIDE), "white")
    for number, group in enumerate(groups[:GROUPS_SHOWN]):
        row, column = divmod(number, columns)
        for place, file in enumerate(group[:SHOWN_OF_A_GROUP]):
            sheet.paste(Image.open(file).resize((SIDE, SIDE - 2)), (column * cell + place * SIDE, row * SIDE))
    sheet.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--picture", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.seed)
    paths = sorted(path for path in arguments.folder.rglob("*") if path.suffix in (".png", ".jpg"))
    paths = [paths[place] for place in random.permutation(len(paths))[: arguments.images]]
    planted = KINDS * COPIES_OF_EACH_KIND
    scans = [scan_image(b"", Image.open(path).convert("RGB")) for path in paths]
    scans += [scan_image(b"", kind(Image.open(paths[row]).convert("RGB"), random)) for row, kind in enumerate(planted)]

    origins(scans[:100])  # so that no import is timed
    started = time.perf_counter()
    found = origins(scans)
    print(f"{len(scans):,} images in {time.perf_counter() - started:.1f} s")
    hits = found[: len(planted)] == found[len(paths) :]
    shares = (f"{kind.__name__} {hits[place :: len(KINDS)].mean():.0%}" for place, kind in enumerate(KINDS))
    print(f"Found {hits.mean():.1%} of {len(planted)} planted copies: {', '.join(shares)}")
    own = found[: len(paths)]
    shared = random.permutation(np.flatnonzero(np.bincount(own) > 1))
    groups = [[paths[row] for row in np.flatnonzero(own == each)] for each in shared]
    print(f"Grouped {sum(map(len, groups)) / len(paths):.1%} of the {len(paths):,} own images, in {len(groups)} groups")
    if arguments.picture:
        draw(groups, arguments.picture)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        main()
