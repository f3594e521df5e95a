"""Settles every `auto` of a recipe's own keys, refuses what cannot run, and warns of what is seldom meant."""

from importlib.util import find_spec

import numpy as np

from lowland.common.capture import why_eager
from lowland.common.engine.compilation import worth_compiling
from lowland.data.images import UNKNOWN
from lowland.data.mirroring import mirroring_swaps_classes
from lowland.data.origins import tell_of_origins
from lowland.data.split import without
from lowland.data.table import other_in
from lowland.models.backbone import Backbone
from lowland.run.experiment import Experiment
from lowland.ssl.remixmatch import ReMixMatch
from lowland.utils.distributed import DistributedContext
from lowland.utils.messages import InputError, needs_extra, note, warn

MOST_IN_A_STEP = 10_000
FEW_TEST_IMAGES = 100
MOST_MISMATCH = 0.2  # of two sets' class shares, in total variation


def settle(experiment: Experiment, backbone: Backbone, distributed: DistributedContext) -> Experiment:
    """Returns the experiment with what each `auto` means for this model, on its device, in so many processes."""
    asked, device, processes = experiment.settings, backbone.device, distributed.world_size
    require_workable(experiment, processes)
    sync_batchnorm = device.type == "cuda" if asked.sync_batchnorm == "auto" else asked.sync_batchnorm
    graphed = asked.cuda_graph is not False and not why_eager(asked, experiment.method, device)

    compiled = asked.compile
    if compiled == "auto":
        breaks_graph = sync_batchnorm and processes > 1 and not asked.model.freeze_batchnorm
        # Outside a CUDA graph, the guards of compiled code cost a GPU's host more than its kernels save.
        can_pay = not (breaks_graph or asked.model.frozen) and (graphed or device.type == "cpu")
        batch = sum(
            sampler.size
            for sampler in (*experiment.trainer.labeled_samplers(), *experiment.trainer.unlabeled_samplers())
        )
        images = asked.steps * batch // processes
        compiled = can_pay and worth_compiling(backbone.model, backbone.preprocessing.shape, images, device)

    flip = asked.data.flip
    if flip == "auto":
        augments = asked.steps and not asked.model.frozen
        flip = not (augments and mirroring_swaps_classes(experiment.table, experiment.split.labeled))
    return experiment.with_settings(
        data=asked.data.model_copy(update={"flip": flip, "resize": backbone.preprocessing.resize}),
        precision=backbone.precision,
        sync_batchnorm=sync_batchnorm,
        cuda_graph=graphed,
        compile=compiled,
        workers=asked.workers_on(device),
    )


def require_workable(experiment: Experiment, processes: int) -> None:
    """Refuses what this split, or this installation, cannot serve."""
    settings, method = experiment.settings, experiment.method
    if settings.track_curvature and find_spec("curvlinops") is None:
        raise InputError(needs_extra("track_curvature", "measure"))
    split = experiment.split
    if settings.data.teacher and experiment.table.taught is None:
        raise InputError(f"data.teacher is set by distill. Run: lowland distill {settings.data.teacher} --out RUN")
    if not len(split.labeled) and (settings.steps or not settings.model.reads_names):
        raise InputError(
            f"No training image of {settings.data.source} has a label, so only the classes' names can make the head. "
            "Use ssl/photos with steps=0, or label some."
        )
    if experiment.trainer.targets == [""] and not len(
        experiment.by_domain(without(split.pool, split.labeled)).get("", [])
    ):
        held_out = ", or hold one out with data.test_domain" if settings.has_domains else ""
        raise InputError(f"data.adapt needs a domain to adapt to. Name its images in data.unlabeled{held_out}.")
    if (needing := method.declaring("needs_validation")) and not len(split.val):
        raise InputError(f"{needing[0]} needs validation images. Set data.val.")
    if method.declaring("takes_all_labeled"):
        sizes = [sampler.size for sampler in experiment.trainer.labeled_samplers()]
        whole = f"method={settings.method} takes all labeled images in every step"
        if sum(sizes) > MOST_IN_A_STEP:
            raise InputError(
                f"{whole}, and there are {sum(sizes):,}. Keep at most {MOST_IN_A_STEP:,} with data.labels."
            )
        if uneven := [size for size in sizes if size % processes]:
            raise InputError(f"{whole}, but {uneven[0]} do not divide among {processes} processes. Set data.labels.")


def warn_of_doubts(experiment: Experiment) -> None:
    settings, method, split = experiment.settings, experiment.method, experiment.split
    model, data = settings.model, settings.data
    if settings.optimizer.warmup >= settings.steps > 0:
        warn(f"optimizer.warmup={settings.optimizer.warmup} outlasts the run, so the rate never reaches its peak.")
    freezing = [key for key in ("freeze_share", "frozen", "lora") if getattr(model, key)]
    if freezing and model.starts_random:
        warn(f"The layers that model.{freezing[0]} freezes are untrained. Turn it off, or use a pretrained model.")
    all_are_labeled = len(split.pool) == len(split.labeled) and not data.teacher
    if method.needs_unlabeled_views and all_are_labeled and experiment.objective.uses_labels:
        warn("Every training image has its label. Hide some with data.labels, or add data.unlabeled.")
    if data.adapt and not (experiment.trainer.loads_unlabeled or model.head_uses_pool):
        warn(
            f"method={settings.method} uses no unlabeled images, so data.adapt changes nothing. "
            "Add a part that does, such as fixmatch, dann or iam."
        )
    if data.adapt and model.fit_head == "auto" and model.find_other and other_in(experiment.table.classes) is None:
        note("Under data.adapt, no image is junk by its looks. To keep junk from the classes, label some `other`.")
    if (
        data.imbalance
        and experiment.trainer.loads_unlabeled
        and (left := len(experiment.trainer.unlabeled)) < len(split.labeled) / 10
    ):
        warn(f"The long tail leaves only {left:,} images for the unlabeled batches. Lower data.labels.")
    if isinstance(experiment.objective, ReMixMatch) and _class_share_mismatch(experiment) > MOST_MISMATCH:
        warn(
            "remixmatch assumes that the unlabeled images have the labels' class shares, but their hidden labels "
            "have others. It may then do worse than the labels alone. Use method=fixmatch."
        )
    tell_of_origins(experiment.table, split)
    if 0 < (count := len(split.test)) < FEW_TEST_IMAGES:
        warn(f"With {count} test images, the accuracy may be off by {100 / count**0.5:.0f} points.")


def _class_share_mismatch(experiment: Experiment) -> float:
    """Returns the total variation between the class shares of the labels and of any hidden labels."""
    table = experiment.table
    given, hidden = table.labels[experiment.split.labeled], table.labels[experiment.trainer.unlabeled]
    hidden = hidden[hidden != UNKNOWN]
    if not len(hidden):
        return 0.0
    shares = [np.bincount(labels, minlength=len(table.classes)) / len(labels) for labels in (given, hidden)]
    return float(np.abs(shares[0] - shares[1]).sum() / 2)
