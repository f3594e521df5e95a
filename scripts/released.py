"""Archives tiny runs as a release stores them, for the tests of the migration: `python scripts/released.py COMMIT`.

The runs are made by that commit's code, through its public API. What it refuses is left out. Names of runs after COMMIT
keep the archive to those. For an earlier release, take this script from the commit that added its archive.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import lowland
from lowland.__main__ import main as command

ROOT = Path(__file__).parents[1]
STORED_AT = Path("/tmp/lowland-release")
"""The runs name their data below it. A test puts its own folder in its place."""

SHORT = "steps=20 batch_size=4 log_every=4 evaluate_every=4 checkpoint_every=12 precision=fp32 workers=0"
SMALL = f"{SHORT} data.image_size=8 data.unlabeled_ratio=2 model.name=cnn-2 optimizer.lr=0.01"
DIGITS = f"{SMALL} data.labels=20 data.val=0.02"
PHOTOS = "data.source=photos data.unlabeled=rest model.name=local-dir:backbone data.image_size=8"
RUNS = {
    "fixmatch": f"ssl/digits {DIGITS} method=fixmatch+iam fixmatch.threshold=0.16 iam.carry=true",
    "ivon": f"ssl/digits {DIGITS} method=flexmatch+ivon flexmatch.threshold=0.14 ivon.sample_size=1000",
    "sft": f"domaingen/digits {DIGITS} method=sft+swad swad.opens_after=1 model.fit_head=true data.test_domain=75",
    "module": f"domaingen/digits {DIGITS} method=dann+wiseft dann.width=4 model.fit_head=true data.test_domain=75",
    "own-part": f"ssl/digits {DIGITS} method=vat+mine parts.mine=my_parts:Mine parts.vat=my_parts:Sharpen",
    "fitted": f"ssl/dinov2 {PHOTOS} precision=fp32 workers=0",
    "frozen": f"ssl/dinov2 {SHORT} {PHOTOS} method=softmatch+sam",
    "lora": f"ssl/dinov2-lora {SHORT} {PHOTOS} model.lora=2",
    "manifest": f"ssl/images {SMALL} data.source=scans.csv model.pretrained=false data.group=patient "
    "data.pixel_range=[0,4095] data.skip_unreadable=true",
    "wrn": f"ssl/iam-cifar10 {SMALL} data.source=photos data.labels=8 data.test=0.2 model.name=wrn-10-1-relu "
    "ema=null optimizer.momentum=0",  # each would be one more copy of its weights
    "photos": "ssl/photos data.source=labels.csv data.unlabeled=rest model.name=open-clip:local-dir:clip "
    "model.second=local-dir:backbone data.image_size=8 precision=fp32 workers=0",
}
STUDENT = f"{SHORT} data.image_size=8 model.name=cnn-2 model.pretrained=false"
"""Its teacher is the run `wrn`."""
SWEEP = f"domaingen/digits {DIGITS} method=erm data.test_domain=75 optimizer.lr=0.01,0.02"
MY_PARTS = """from lowland.common.objective import AuxiliaryLoss, Goal, Objective, supervised


class Mine(Objective):
    def goal(self, batch, clean, context):
        context.memory.running_mean("logits", clean.constant.mean(0), 0.0, 0.5)
        return Goal(batch.labeled, lambda logits: supervised(logits, batch, context))


class Sharpen(AuxiliaryLoss):
    def goal(self, batch, clean, context):
        context.memory.running_mean("spread", clean.constant.std(), 0.0, 0.5)
        return Goal(batch.labeled, lambda logits: {"sharpen": -0.01 * logits.std()})
"""


def write_inputs() -> None:
    """Writes the images, the manifest, the backbone and the user's parts that the runs name."""
    random, lines = np.random.default_rng(0), ["path,label,patient"]
    for number in range(40):
        name = ("dim", "lit")[number % 2]
        values = random.integers(0, 200, (8, 8, 3)) + 50 * (number % 2)
        photo = Path(f"photos/{name}/{number}.jpg" if number < 28 else f"rest/{number}.png")
        scan = Path(f"scans/{number}.png")
        for path, pixels in ((photo, values.astype("uint8")), (scan, 16 * values[..., 0].astype("uint16"))):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
        lines.append(f"{scan},{name},P{number // 4}")
    Path("scans/7.png").write_bytes(b"damaged")
    Path("scans.csv").write_text("\n".join(lines))
    Path("my_parts.py").write_text(MY_PARTS)
    shape: dict[str, Any] = {"img_size": 8, "patch_size": 4, "depth": 1, "embed_dim": 8, "num_heads": 1}
    model = timm.create_model("test_vit", num_classes=0, **shape)
    timm.models.save_for_hf(model, "backbone", model_args=shape, safe_serialization=True)


def write_clip() -> None:
    import open_clip

    vision = {"image_size": 8, "patch_size": 4, "layers": 1, "width": 8, "head_width": 8}
    text = {"context_length": 16, "width": 4, "heads": 1, "layers": 1}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text}
    weights = open_clip.CLIP(**config).state_dict()
    tokens = weights["token_embedding.weight"]
    tokens.copy_(tokens[torch.arange(len(tokens)) % 61])  # so that the archive compresses them
    Path("clip").mkdir()
    Path("clip/open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(weights, "clip/open_clip_model.safetensors")


def write_labels() -> None:
    """Writes what the labeling page does: a label for each photo, a skipped image, and a class with no label."""
    from lowland.commands.label.labels import Decision, Labels

    decisions = {str(path): Decision(path.parent.name, "at random") for path in sorted(STORED_AT.glob("photos/*/*"))}
    skipped = {str(STORED_AT / "rest/28.png"): Decision("", "by the model")}
    Labels(STORED_AT / "labels.csv", ["lit", "dim", "dark"]).decide(decisions | skipped)


def store(names: list[str]) -> None:
    """Makes each run twice: finished, and stopped one step after its first checkpoint."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    write_inputs()
    if "photos" in names:
        write_clip()
        write_labels()
    save = torch.save

    def save_and_signal(*arguments: Any) -> None:
        save(*arguments)
        signal.raise_signal(signal.SIGTERM)

    made = {}
    for name in names:
        folder, arguments = Path("runs", name), RUNS[name]
        with suppress(ValueError):
            steps = lowland.train(*arguments.split(), out=folder / "finished").step
            made[name] = arguments
            if steps or "steps=" in arguments:
                with patch("torch.save", save_and_signal), suppress(RuntimeError):
                    lowland.train(*arguments.split(), out=folder / "stopped")
    command(["sweep", *SWEEP.split(), "--seeds", "2", "--out", "sweep"])
    commands = subprocess.run([sys.executable, "-m", "lowland", "-h"], capture_output=True, text=True).stdout
    if "distill" in commands and "wrn" in made:
        distill = ["distill", "runs/wrn/finished", *STUDENT.split(), "--out"]
        command([*distill, "runs/student/finished"])
        with patch("torch.save", save_and_signal):
            command([*distill, "runs/student/stopped"])
    if "soup" in commands:
        command(["soup", *map(str, Path("sweep").glob("*/seed=0*")), "--out", "runs/soup/finished"])
    for path in max(Path("sweep").glob("*/seed=1*")).iterdir():  # as if the sweep had not got that far
        if path.name != "plan.json":
            path.unlink()
    for finished in Path("runs").glob("*/finished"):
        shown = "scans/1.png" if finished.parent.name == "manifest" else "rest"
        with finished.with_name("predictions.csv").open("w") as file, redirect_stdout(file):
            command(["predict", str(finished), shown])
    with Path("report.json").open("w") as file, redirect_stdout(file):
        command(["report", "sweep", "--format", "json"])
    Path("commands.json").write_text(json.dumps(made | {"sweep": SWEEP}, indent=2))


def archive(commit: str, *names: str) -> None:
    code = STORED_AT.with_name("lowland-release-code")
    for folder in (code, STORED_AT):
        folder.mkdir()
    try:
        source = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", code], input=source, check=True)
        environment = os.environ | {"PYTHONPATH": str(code), "PYTHONDONTWRITEBYTECODE": "1"}
        subprocess.run([sys.executable, Path(__file__).resolve(), *names], cwd=STORED_AT, env=environment, check=True)
        for spare in STORED_AT.rglob("checkpoint.previous.pt"):
            spare.unlink()
        with tarfile.open(ROOT / f"tests/released/{commit}.tar.xz", "x:xz") as file:
            file.add(STORED_AT, ".")
    finally:
        for folder in (code, STORED_AT):
            shutil.rmtree(folder)


if __name__ == "__main__":
    if Path.cwd() == STORED_AT:  # this script's call of itself, under the release
        with patch("socket.gethostname", lambda: "host"):
            store(sys.argv[1:] or list(RUNS))
    else:
        archive(*sys.argv[1:])
