"""Times embedding with DINOv2-S, decoding included: `python -m scripts.benchmark.embedding FOLDER`.

Lowland starts from an empty store in each round. OpenVINO takes part where it is installed.
"""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime
import timm
import torch
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from torch import Tensor
from torchvision import transforms

from lowland.data.reading import read_table
from lowland.models.embedding import embed
from lowland.run.experiment import draw_experiment
from lowland.run.recipes import load_recipe
from lowland.run.stages.backbone import first_backbone
from lowland.utils import hardware
from lowland.utils.messages import quietly
from lowland.utils.process import tune_process

IMAGES, BATCH, SIDE, ROUNDS = 128, 32, 224, 3


def plain_loop(paths: list[str], config: dict[str, Any], model: Callable[[Tensor], Any]) -> Callable[[], Tensor]:
    steps = transforms.Resize((SIDE, SIDE)), transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])
    transform = transforms.Compose(steps)

    @torch.no_grad()
    def loop() -> Tensor:
        batches = (paths[start : start + BATCH] for start in range(0, len(paths), BATCH))
        images = (torch.stack([transform(Image.open(path).convert("RGB")) for path in batch]) for batch in batches)
        return torch.cat([torch.as_tensor(model(each)).float().cpu() for each in images])

    return loop


def runtimes(model: torch.nn.Module, folder: Path) -> dict[str, Callable[[Tensor], Any]]:
    """Returns the model in each of the other runtimes, on the CPU."""
    full, small = folder / "fp32.onnx", folder / "int8.onnx"
    torch.onnx.export(model, (torch.zeros(BATCH, 3, SIDE, SIDE),), full, input_names=["x"], verbose=False)
    quantize_dynamic(full, small, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)

    def in_onnx_runtime(path: Path) -> Callable[[Tensor], Any]:
        session = onnxruntime.InferenceSession(path)
        return lambda images: session.run(None, {"x": images.numpy()})[0]

    found = {"ONNX Runtime": in_onnx_runtime(full), "ONNX Runtime, int8": in_onnx_runtime(small)}
    if find_spec("openvino"):
        compiled = import_module("openvino").compile_model(full, "CPU")
        found["OpenVINO"] = lambda images: compiled(images.numpy())[0]
    return found


def main(scratch: Path) -> None:
    tune_process()
    recipe = load_recipe("ssl/dinov2", f"data.source={sys.argv[1]}", "data.resize=squash")
    device = hardware.best_device()
    experiment = draw_experiment(recipe, table := read_table(recipe.settings.data))
    rows, backbone = experiment.split.pool[:IMAGES], first_backbone(experiment, device)
    model: Any = timm.create_model(recipe.settings.model.name, pretrained=True, img_size=SIDE, num_classes=0).eval()
    others = runtimes(model, scratch)
    compiled = torch.compile(model.to(device))
    models = {"A plain fp32 timm loop": lambda x: model(x.to(device)), "compiled": lambda x: compiled(x.to(device))}
    paths = list(map(table.images.name, rows))
    loops = {name: plain_loop(paths, model.pretrained_cfg, each) for name, each in (models | others).items()}

    def ours(precision: hardware.Precision) -> Callable[[], Tensor]:
        def loop() -> Tensor:
            os.environ["XDG_CACHE_HOME"] = str(scratch / str(time.time_ns()))
            workers = recipe.settings.workers_on(device)
            return embed(replace(backbone, precision=precision), table, rows, workers)[rows].cpu()

        return loop

    precisions: list[hardware.Precision] = ["fp32", hardware.best_precision(device), backbone.precision]
    loops |= {f"Lowland, {each}": ours(each) for each in dict.fromkeys(precisions)}
    features, seconds = {name: loop() for name, loop in loops.items()}, {name: list[float]() for name in loops}
    for name in [*loops] * ROUNDS:
        started = time.perf_counter()
        loops[name]()
        seconds[name].append(time.perf_counter() - started)
    plain = next(iter(loops))
    print(f"{hardware.describe(device)}, where `precision: auto` is {backbone.precision}. Medians of {ROUNDS} rounds.")
    for name, own in seconds.items():
        cosine = torch.cosine_similarity(features[name], features[plain]).min()
        speed_up = median(seconds[plain]) / median(own)
        print(f"{name}: {len(rows) / median(own):.1f} images/s, {speed_up:.2f} times, cosines from {cosine:.4f}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder, quietly():
        main(Path(folder))
