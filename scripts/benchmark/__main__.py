"""Times Lowland's training step beside plain PyTorch, on made-up images. It downloads nothing.

    python -m scripts.benchmark                         # everything
    python -m scripts.benchmark --only ssl compile=false    # a part, with overrides for Lowland's steps

On a GPU the sizes are those of the published protocols, and on a CPU they are smaller. The contenders take turns.
"""

import time
from argparse import ArgumentParser
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from lowland.common.data.batched import SHIFT_DRAWS, RandAugment, shifted
from lowland.utils import hardware
from scripts.benchmark import contender, plain
from scripts.benchmark.loading import race_loading
from tests.common.data.reference import pil_rand_augment, pil_shift

# For each method, its baseline and then the overrides of its cheaper forms.
METHODS: dict[str, dict[str, tuple[Callable[..., Any], list[str]]]] = {
    "ssl": {
        "fixmatch": (plain.fixmatch, []),
        "fixmatch+iam": (partial(plain.fixmatch, iam=True), ["iam.subsample=8", "iam.carry=true iam.subsample=8"]),
    },
    "fast": {"remixmatch": (plain.remixmatch, [])},
    "domaingen": {
        "erm": (plain.erm, []),
        "sam": (plain.sam, []),
        "sft": (plain.sft, ["sft.every=2 sft.model=cnn-8"]),
    },
}
DOMAINS = ["model.pretrained=false", "data.test_domain=a", "sft.targets=projected", "sft.train_on=all"]
SMALLER = ["model.name=resnet18.a1_in1k", "data.image_size=96", "batch_size=16", "steps=300"]  # too few to compile
RECIPES = {
    "cuda": {"ssl": ["ssl/cifar10"], "fast": ["ssl/cifar10-fast"], "domaingen": ["domaingen/pacs", *DOMAINS]},
    "cpu": {
        "ssl": ["ssl/cifar10", "batch_size=16"],
        "fast": ["ssl/cifar10-cpu"],
        "domaingen": ["domaingen/pacs", *DOMAINS, *SMALLER],
    },
}


class Entry(NamedTuple):
    method: str
    form: str
    precision: str
    baseline: Callable[..., Any] | None = None


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", choices=[*METHODS, "views", "loading"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_intermixed_args()

    device = hardware.best_device()
    print(f"{hardware.describe(device)}, torch {torch.__version__}. Medians of {arguments.rounds} rounds.")
    print(f"`precision: auto` is {hardware.best_precision(device)} here.")
    if arguments.only in (None, "views"):
        race_views(device, arguments.rounds)
    if arguments.only in (None, "loading"):
        with TemporaryDirectory() as folder:
            source = f"data.source={made_up_images(Path(folder), 'domaingen')}"
            race_loading(
                [*RECIPES["cuda"]["domaingen"], source, *arguments.overrides * bool(arguments.only)], arguments.rounds
            )
    for task in METHODS:
        if arguments.only in (None, task):
            with TemporaryDirectory() as folder:
                recipe = [*RECIPES[device.type][task], f"data.source={made_up_images(Path(folder), task)}"]
                race_steps(task, recipe, arguments.overrides, arguments.rounds)


def race_steps(task: str, recipe: list[str], overrides: list[str], rounds: int) -> None:
    device = hardware.best_device()
    rates = {str(precision): 0.0 for precision in ("fp32", hardware.best_precision(device))}
    asked = [word.removeprefix("precision=") for word in overrides if word.startswith("precision=")]
    rates |= dict.fromkeys(asked, 0.0)
    entries = []
    for method, (baseline, cheaper) in METHODS[task].items():
        entries.append(Entry(method, "plain PyTorch", "fp32", baseline))
        entries += [Entry(method, form, precision) for form in ["", *cheaper] for precision in asked or rates]
        if device.type == "cuda":
            entries.append(Entry(method, "cuda_graph=false", hardware.best_precision(device)))

    with ExitStack() as stack:
        pools = {entry: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for entry in entries}
        for entry, pool in pools.items():
            shared = [word for word in recipe if entry.method == "sft" or not word.startswith("sft.")]
            own = ["compile=false", "cuda_graph=false"] if entry.baseline else [*entry.form.split(), *overrides]
            words = [*shared, f"method={entry.method}", f"precision={entry.precision}", *own]
            pool.submit(contender.start, words, entry.baseline).result()

        def ask(question: str) -> dict[Entry, Any]:
            return {entry: pool.submit(contender.answer, question).result() for entry, pool in pools.items()}

        samples = []
        for _ in range(rounds):
            rates = {precision: max(best, multiply_rate(device, precision)) for precision, best in rates.items()}
            samples.append(ask("time"))
        footprints, all_reduces = ask("footprint"), ask("all_reduces")

    print("\nThe multiply rate:", ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in rates.items()))

    print(
        "\n| Method | Form | Precision | Seconds a step | Range | Speed-up | Of the multiply rate | Tensors, MB ",
        end="",
    )
    print("| Process, MB | Waiting for data | Warm-up, s | Operations | All-reduces | GPU busy |\n" + "|---" * 14 + "|")
    for entry in entries:
        seconds, footprint = [sample[entry] for sample in samples], footprints[entry]
        if entry.baseline:
            to_beat = median(seconds)
        cells = [
            *entry[:3],
            f"{median(seconds):.3g}",
            f"{min(seconds):.3g} to {max(seconds):.3g}",
            f"{to_beat / median(seconds):.2f}",
            f"{footprint.flops / median(seconds) / rates[entry.precision]:.0%}",
            f"{footprint.tensor_bytes / 1e6:,.0f}",
            f"{footprint.process_bytes / 1e6:,.0f}",
            "" if entry.baseline else f"{footprint.share_waiting(median(seconds)):.1%}",
            f"{footprint.warm_up:.0f}",
            f"{footprint.operations:,.0f}",
            "" if entry.baseline else f"{all_reduces[entry]:g}",
            "" if footprint.busy is None else f"{footprint.busy / median(seconds):.0%}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


def race_views(device: torch.device, rounds: int) -> None:
    """Weak and strong pairs of 32-pixel images, a batch of 448 at a time, on one core and on any GPU."""
    random, rows = np.random.default_rng(0), np.arange(448)
    pixels = random.integers(0, 256, (len(rows), 32, 32, 3), dtype=np.uint8)
    rand_augment = RandAugment("fixmatch", 2)

    def by_pil() -> None:
        np.stack([pil_shift(image) for image in pixels])
        np.stack([pil_rand_augment(pil_shift(image)) for image in pixels])

    def batched(store: torch.Tensor) -> None:
        both = shifted(store, np.tile(rows, 2), random.random((2 * len(rows), SHIFT_DRAWS)), flip=True)
        rand_augment.apply(both[len(rows) :], random.random((len(rows), rand_augment.draws)))

    ways: dict[str, Callable[[], Any]] = {"PIL": by_pil}
    ways |= {f"batched, {kind}": partial(batched, torch.tensor(pixels, device=kind)) for kind in ("cpu", device.type)}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    samples = [{name: _seconds(way, device) for name, way in ways.items()} for _ in range(4 * rounds)]
    torch.set_num_threads(threads)
    seconds = {name: median(sample[name] for sample in samples) for name in ways}
    print("\n| Views | Pairs a second | Speed-up |\n|---|---|---|")
    for name, each in seconds.items():
        print(f"| {name} | {len(rows) / each:,.0f} | {seconds['PIL'] / each:.1f} |", flush=True)


def multiply_rate(device: torch.device, precision: str) -> float:
    """The best of several runs, in FLOP/s. On a GPU, fp32 is TF32, as it is for convolutions."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device).to(hardware.HALVES.get(precision, torch.float32))
    torch.backends.cuda.matmul.allow_tf32 = True
    return 2 * side**3 / min(_seconds(lambda: matrix @ matrix, device) for _ in range(10))


def made_up_images(root: Path, task: str) -> Path:
    random = np.random.default_rng(0)
    domains, side, each = ([""], 32, 200) if task != "domaingen" else ("abcd", 227, 45)
    for folder in (root / domain / str(label) for domain in domains for label in range(10)):
        folder.mkdir(parents=True)
        for index in range(each):
            blobs = Image.fromarray(random.integers(0, 256, (8, 8, 3), dtype=np.uint8))
            blobs.resize((side, side)).save(folder / f"{index}.jpg")
    return root


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    started = time.perf_counter()
    work()
    contender.wait_for(device)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
