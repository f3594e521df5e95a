"""Which measure ranks the generalization gap best, over 24 runs: `python -m scripts.studies.ranking`."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from lowland.commands.cli import main as lowland
from scripts.studies import FIGURES

SWEEP = (
    "sweep ssl/digits method=erm,sam optimizer.lr=0.003,0.02,0.1 optimizer.weight_decay=0,0.02 --seeds 2 "
    "model.name=cnn-4 data.image_size=16 data.labels=100 data.split_seed=0 steps=300 evaluate_every=300"
)


def main() -> None:
    with TemporaryDirectory() as runs, TemporaryDirectory() as pictures:
        lowland([*SWEEP.split(), "--out", runs])
        lowland(["measure", runs, "--probes", "8", "--pictures", pictures])
        shutil.copy(Path(pictures) / "against-gap.png", FIGURES / "ranking.png")


if __name__ == "__main__":
    main()
