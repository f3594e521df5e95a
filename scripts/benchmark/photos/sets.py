"""The twelve data sets of the benchmark, and the sample that it takes of each."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

IMAGES, MOST_CLASSES, FEWEST_OF_A_CLASS = 400, 12, 33
SUFFIXES = ".jpg", ".png", ".ppm"
BACKGROUND = "BACKGROUND_Google"  # Caltech-101's folder of clutter
DIGITS = {str(digit): f"digit {digit}" for digit in range(10)}
WORDS: dict[str, dict[str, str]] = {
    "caltech101": {},
    "cifar100": {},
    "clothing": {},
    "coffee": {
        "1_health": "healthy coffee leaf",
        "2_miner": "coffee leaf with leaf miner",
        "3_rust": "coffee leaf with rust",
        "4_phoma": "coffee leaf with brown leaf spot",
        "5_cercospora": "coffee leaf with cercospora spot",
    },
    "elpv": {"sound": "sound solar cell", "defective": "defective solar cell"},
    "groceries": {},
    "hand-signs": {str(digit): f"hand sign for {digit}" for digit in range(10)},
    "malaria": {"Parasitized": "blood cell with a malaria parasite", "Uninfected": "healthy blood cell"},
    "mnist": DIGITS,
    "mnist-m": DIGITS,
    "traffic-signs": {
        **{f"{speed}_kmh": f"speed limit {speed} sign" for speed in (30, 50, 70, 120)},
        "baustelle": "road works sign",
        "gefahrenstelle": "general danger sign",
        "kreisverkehr": "roundabout sign",
        "stopp": "stop sign",
        "ueberholverbot": "no overtaking sign",
        "verbot_der_einfahrt": "no entry sign",
        "vorbeifahren_rechts": "keep right sign",
        "vorfahrt_gewaehren": "yield sign",
    },
    "trashnet": {},
}
"""For each set, the words that a user would give for its classes. With none, they are the folders' names."""


class Sample(NamedTuple):
    files: list[Path]
    labels: np.ndarray
    words: list[str]


def sample_of(folder: Path) -> Sample:
    """Draws as many images of each class. Of a set with many classes, it draws the classes too."""
    generator, words = np.random.default_rng(0), WORDS[folder.name]
    files = {name: own for name, own in _files_by_class(folder).items() if len(own) >= FEWEST_OF_A_CLASS}
    names = [name for name in sorted(files) if name in words or not (words or name == BACKGROUND)]
    names = sorted(generator.permutation(names)[:MOST_CLASSES].tolist())
    drawn = [generator.permutation(np.array(files[name]))[: IMAGES // len(names)].tolist() for name in names]
    labels = np.repeat(np.arange(len(names)), list(map(len, drawn)))
    return Sample([file for own in drawn for file in own], labels, [words.get(name, name) for name in names])


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    if folder.name == "elpv":
        for name, chance, _ in map(str.split, (folder / "labels.csv").read_text().splitlines()):
            files["defective" if float(chance) > 0.5 else "sound"].append(folder / name)
    elif folder.name == "mnist-m":
        for name, digit in map(str.split, (folder / "mnist_m_test_labels.txt").read_text().splitlines()):
            files[digit].append(folder / "mnist_m_test" / name)
    else:
        for file in sorted(folder.rglob("*")):
            if file.suffix.lower() in SUFFIXES:
                files[file.parent.name].append(file)
    return files
