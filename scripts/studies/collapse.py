"""Makes FixMatch + IAM collapse on the built-in digits, and changes one thing at a time. It prints Markdown."""

from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from torch import Tensor

import lowland
from lowland.common.data.batches import Batch
from lowland.run.folder.result import Result
from lowland.ssl.fixmatch import FixMatch

SEEDS = 0, 1, 2
# Tiny images, a high rate and a strong penalty bring out in a minute what takes a WRN-28-2 thousands of steps.
RUN = (
    "ssl/digits steps=1200 log_every=100 evaluate_every=null model.name=wrn-10-1 data.image_size=8 "
    "data.unlabeled_ratio=7 data.strong_ops=3 optimizer.lr=0.1 optimizer.weight_decay=2e-3 precision=fp32"
)
SPLIT = "parts.split=scripts.studies.collapse:SplitFixMatch"
STRONG = "iam.rho=0.3 iam.beta=10"
VARIANTS = {
    "Two passes, and a strong penalty": f"method=split+iam {SPLIT} {STRONG}",
    "The same, with no penalty": f"method=split {SPLIT}",
    "The same, with views that look alike": f"method=split+iam {SPLIT} {STRONG} data.strong_ops=0 data.cutout=false",
    "One pass, and the strong penalty": f"method=fixmatch+iam {STRONG}",
    "One pass, and IAM's defaults": "method=fixmatch+iam",
    "One pass, and no penalty": "method=fixmatch",
}


class SplitFixMatch(FixMatch):
    """Takes its guesses and S from a pass of labeled and weak views, and its loss from labeled and strong ones."""

    static = True

    def companions(self, batch: Batch) -> list[Tensor]:
        return []


def train(variant: str, seed: int, out: Path) -> Result:
    return lowland.train(*RUN.split(), *variant.split(), f"seed={seed}", out=out)


def main() -> None:
    print("| Run | Test accuracy of each seed | Accepted | Largest class of the guesses |\n|---|---|---|---|")
    for name, variant in VARIANTS.items():
        with TemporaryDirectory() as folder:
            ends = [train(variant, seed, Path(folder) / str(seed)).history[-1] for seed in SEEDS]
        accuracies = ", ".join(f"{100 * end['accuracy/test']:.0f}" for end in ends)
        accepted = fmean(end["pseudo_labels/accepted"] for end in ends)
        largest = ", ".join(f"{end['pseudo_labels/largest_class']:.0%}" for end in ends)
        print(f"| {name} | {accuracies} | {accepted:.0%} | {largest} |", flush=True)


if __name__ == "__main__":
    main()
