"""What is wrong with an experiment, or seldom meant, as far as that shows before it runs."""

from importlib.util import find_spec

from lowland.common.data.leaks import warn_of_leaks
from lowland.common.experiment import Experiment
from lowland.common.training.build import labeled_samplers
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, needs_extra

MOST_IN_A_STEP = 10_000
FEW_TEST_IMAGES = 100


def require_workable(experiment: Experiment, processes: int) -> None:
    """Refuses what this split, or this installation, cannot serve."""
    settings, method = experiment.settings, experiment.method
    if settings.track_curvature and find_spec("curvlinops") is None:
        raise InputError(needs_extra("track_curvature", "measure"))
    if (needing := method.declaring("needs_validation")) and not len(experiment.split.val):
        raise InputError(f"{needing[0]} needs validation images. Set data.val.")
    if method.declaring("takes_all_labeled"):
        sizes = [sampler.size for sampler in labeled_samplers(experiment)]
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
    for part in method.parts.values():
        if caution := part.caution(method, settings):
            warn(caution)
    if method.needs_unlabeled_views and len(split.pool) == len(split.labeled) and experiment.objective.uses_labels:
        warn("Every training image has its label. Hide some with data.labels, or add data.unlabeled.")
    if data.target_domains and not (experiment.loads_unlabeled or model.fit_head == "propagate"):
        warn(
            f"method={settings.method} uses no unlabeled images, so data.adapt changes nothing. "
            "Add a part that does, such as fixmatch, dann or iam."
        )
    if data.imbalance and experiment.loads_unlabeled and (left := len(experiment.unlabeled)) < len(split.labeled) / 10:
        warn(f"The long tail leaves only {left:,} images for the unlabeled batches. Lower data.labels.")
    warn_of_leaks(experiment.table, split, experiment.cross_validates)
    if 0 < (count := len(split.test)) < FEW_TEST_IMAGES:
        warn(f"With {count} test images, the accuracy may be off by {100 / count**0.5:.0f} points.")
