"""Checks the CUDA graph, the device's views and embedding, and times seven steps with their data. It prints Markdown.

The quick checks share a process. Every other row has its own, so that a crash or a hang costs only that row. They warm
up side by side, and are timed in turn. Without a GPU, they run at toy sizes, which checks only this script.
"""

import os
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from lowland.common.capture import CapturedStep
from lowland.models.embedding import embed
from lowland.models.scoring import EvalLoader
from lowland.run.experiment import draw_experiment
from lowland.run.launch import launch
from lowland.run.recipes import load_recipe
from lowland.run.stages.backbone import first_backbone
from lowland.run.stages.train import trial_step
from lowland.utils import hardware
from lowland.utils.distributed import init_distributed
from lowland.utils.messages import note
from scripts.benchmark import contender
from scripts.benchmark.__main__ import DOMAINS, made_up_images
from scripts.gpu_accuracy import check_accuracy

WARM_BY, DONE_BY = 450, 570  # seconds
STEPS = 20
SSL = "ssl/digits steps=20 log_every=4 model.dropout=0.1 workers=0 compile=false"
UNSEEN = (
    "domaingen/digits steps=20 model.dropout=0.1 workers=0 compile=false data.labels=100 data.test_domain=[45,60,75]"
)
COMPARED = [
    f"{SSL} method=fixmatch+iam fixmatch.threshold=0.2",
    f"{SSL} method=flexmatch+iam iam.carry=true iam.subsample=4 precision=fp16",
    f"{SSL} method=freematch+iam-s micro_batch=8",
    f"{SSL} method=softmatch+vgd vgd.degrees=5",
    f"{SSL} method=remixmatch+iam optimizer.name=muon data.strong_labeled=true",
    f"{UNSEEN} method=coral+sft+swad",
    f"{UNSEEN} method=mixup+irm+sagm irm.from_step=9",
]
TIMED = [
    ("ssl/cifar10", "method=fixmatch"),
    ("ssl/cifar10", "method=fixmatch+iam"),
    ("ssl/cifar10", "method=fixmatch+iam iam.subsample=8"),
    ("ssl/cifar10", "method=fixmatch+iam iam.carry=true iam.subsample=8"),
    ("ssl/cifar10-fast", "method=remixmatch"),
    ("domaingen/pacs", "method=erm"),
    ("domaingen/pacs", "method=sft"),
]
TOY = ["model.name=cnn-2", "model.freeze_batchnorm=false", "batch_size=8", "data.image_size=16", "compile=false"]


def against_eager(run: str, spoil: bool = False) -> str:
    """Takes the steps both ways. With `spoil`, the model reads the device, which no capture allows."""
    with init_distributed() as distributed, torch.backends.cudnn.flags(enabled=True, deterministic=True):
        device = hardware.best_device()
        experiment = draw_experiment(load_recipe(*run.split()))
        (eager, batches), (again, _), (step, _) = (trial_step(experiment, device, distributed) for _ in range(3))
        if not step.settings.cuda_graph:
            return "skipped: no CUDA device"
        if spoil:
            step.network.model.register_forward_hook(lambda _, __, logits: logits + 0 * logits.sum().item())
        captured = CapturedStep(step)
        for index, batch in enumerate(batches.load(range(STEPS), device, workers=0)):
            for take_step in (eager, again, captured):
                take_step(batch, index)
    weights = [each.network.flatten(each.network.weights.values()) for each in (eager, again, step)]
    noise, difference = (float((weights[0] - other).abs().max()) for other in weights[1:])
    passed = bool(captured.replays) != spoil and difference <= 10 * noise + 1e-5
    graphs = f"{len(captured.replays)} graphs, {difference:.1e} from the eager weights, which repeat to {noise:.1e}"
    return f"{'ok' if passed else 'FAILED'}: {graphs}. {captured.fault}".strip()


def with_nccl(folder: Path) -> str:
    """With one GPU, the collectives still run."""
    launch(partial(_leave_verdict, folder), min(2, torch.cuda.device_count()) or 2)
    return "; ".join(path.read_text() for path in sorted(folder.glob("*.verdict")))


def _leave_verdict(folder: Path) -> None:
    (folder / f"{os.environ['RANK']}.verdict").write_text(against_eager(COMPARED[0]))


def views_against_cpu(run: str) -> str:
    _, batches = trial_step(draw_experiment(load_recipe(*run.split())), torch.device("cpu"))
    devices = torch.device("cpu"), hardware.best_device()
    here, there = (torch.cat(next(batches.load(range(1), device, 0)).strong).cpu() for device in devices)
    share = float(((here - there).abs() > 0.05).float().mean())
    return f"{'ok' if share < 0.01 else 'FAILED'}: {share:.2%} of the values differ from the CPU's by over 6 levels"


def embedding_against_cpu(source: str, on_gpu: bool) -> str:
    """Embeds with an untrained DINOv2-S, since the check downloads nothing."""
    keys = source, "model.pretrained=false", f"data.image_size={224 if on_gpu else 28}"
    experiment, device = draw_experiment(load_recipe("ssl/dinov2", *keys)), hardware.best_device()
    here, there = (first_backbone(experiment, each) for each in (torch.device("cpu"), device))
    table, few, rows = experiment.table, experiment.split.pool[:8], experiment.split.pool[: 2048 if on_gpu else 16]
    embed(there, table, few, workers=0)  # which warms up
    started = time.monotonic()
    found = embed(there, table, rows, experiment.settings.workers_on(device))[few].cpu()
    rate = (len(rows) - len(few)) / (time.monotonic() - started)
    (images,) = EvalLoader(table.images, here.preprocessing).load(few, here.device, workers=0)
    cosine = float(torch.cosine_similarity(found, replace(here, precision="fp32").features(images)).min())
    verdict = "ok" if cosine > 0.99 else "FAILED"
    return f"{verdict}: {rate:,.0f} images/s in {there.precision}, with cosines to the CPU's fp32 from {cosine:.4f}"


def timing() -> str:
    seconds, alone = contender.answer("time_with_data"), contender.answer("time")
    operations, busy = contender.answer("operations"), contender.answer("busy")
    cells = [f"{1000 * seconds:.1f}", f"{1000 * alone:.1f}", f"{1000 * busy:.1f}" if busy else "", f"{operations:,.0f}"]
    return " | ".join([*cells, contender.answer("form")])


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for the timed steps or the runs, such as compile=false")
    parser.add_argument("--accuracy", metavar="SOURCE", help="instead, train FixMatch and IAM on this CIFAR-10")
    arguments = parser.parse_args()
    if arguments.accuracy:
        return check_accuracy(arguments.accuracy, arguments.overrides)
    overrides, started, on_gpu = arguments.overrides, time.monotonic(), torch.cuda.is_available()

    with TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        os.environ["XDG_CACHE_HOME"] = scratch
        sources = {task: f"data.source={made_up_images(folder / task, task)}" for task in ("ssl", "domaingen")}
        pids: dict[Future[Any], Future[int]] = {}

        def new_process() -> Callable[..., Future[Any]]:
            pool = ProcessPoolExecutor(1, get_context("spawn"), initializer=os.setsid)
            pid = pool.submit(os.getpid)
            stack.callback(_end, pid)

            def submit(*arguments: Any, **keywords: Any) -> Future[Any]:
                future = pool.submit(*arguments, **keywords)
                pids[future] = pid
                return future

            return submit

        def outcome(future: Future[Any], by: float) -> str:
            try:
                return future.result(max(1, started + by - time.monotonic()))
            except Exception as error:  # it goes in the report
                if not future.done():  # or it would slow the timed steps
                    _end(pids[future])
                return f"FAILED: {type(error).__name__} {' '.join(str(error).split()):.200}".replace("|", "/")

        plain = new_process()
        checks = {run.partition("method=")[2]: plain(against_eager, run) for run in COMPARED}
        checks["FixMatch's views"] = plain(views_against_cpu, f"{SSL} method=fixmatch {sources['ssl']}")
        of_domains = f"domaingen/digits method=fixmatch data.views=device data.labels=20 {sources['domaingen']}"
        checks["DomainBed's views"] = plain(views_against_cpu, of_domains)
        checks["A capture that must fail"] = plain(against_eager, COMPARED[0], spoil=True)
        checks["Compiled passes"] = new_process()(against_eager, f"{COMPARED[0]} compile=true")
        checks["NCCL"] = new_process()(with_nccl, folder)
        timed = {}
        for recipe, form in TIMED:
            task = recipe.split("/")[0]
            words = [recipe, sources[task], *form.split(), *DOMAINS[:2] * (task == "domaingen")]
            submit = new_process()
            timed[recipe, form] = submit, submit(contender.start, [*words, *TOY * (not on_gpu), *overrides], None)

        note("Warming up, which takes some minutes.")
        verdicts = {name: outcome(future, WARM_BY) for name, future in checks.items()}
        faults = {key: outcome(future, WARM_BY) for key, (_, future) in timed.items()}
        verdicts["Embedding"] = outcome(plain(embedding_against_cpu, sources["ssl"], on_gpu), DONE_BY)
        cells = {key: faults[key] or outcome(submit(timing), DONE_BY) for key, (submit, _) in timed.items()}

    print(f"# Lowland on {hardware.describe(hardware.best_device())}\n\n{_versions()}\n\n| Check | Result |\n|---|---|")
    print("\n".join(f"| {name} | {verdict} |" for name, verdict in verdicts.items()))
    print(
        "\n| Recipe | Step | ms, with data | ms, without | ms busy | Operations dispatched | Form |\n"
        + "|---" * 7
        + "|"
    )
    print("\n".join(f"| {recipe} | {form} | {row} |" for (recipe, form), row in cells.items()))
    toy = "" if on_gpu else " There is no GPU, so the sizes were toy ones."
    print(
        f"\nOn made-up images{''.join(f', {each}' for each in overrides)}, in {time.monotonic() - started:.0f} s.{toy}"
    )
    return int(any("FAILED" in text for text in (*verdicts.values(), *cells.values())))


def _end(pid: Future[int]) -> None:
    with suppress(Exception):  # it may have crashed
        os.killpg(pid.result(), signal.SIGKILL)


def _versions() -> str:
    commit = subprocess.run("git describe --always --dirty", shell=True, capture_output=True, text=True).stdout.strip()
    gpus = f"{torch.cuda.device_count()} GPUs, {hardware.cores()} cores"
    return f"{gpus}, torch {torch.__version__}, CUDA {torch.version.cuda}, Lowland {commit or 'from no checkout'}."


if __name__ == "__main__":
    sys.exit(main())
