"""Settles every `auto` of a recipe's own keys, and refuses what cannot run."""

from lowland.common.engine.compilation import worth_compiling
from lowland.common.experiment import Experiment
from lowland.common.models.backbone import Backbone
from lowland.common.stages.checks import require_workable
from lowland.common.training.build import labeled_samplers, unlabeled_samplers
from lowland.common.training.capture import why_eager
from lowland.common.utils import hardware
from lowland.common.utils.distributed import DistributedContext


def settle(experiment: Experiment, backbone: Backbone, distributed: DistributedContext) -> Experiment:
    """Returns the experiment with what each `auto` means for this model, on its device, in so many processes."""
    asked, device, processes = experiment.settings, backbone.device, distributed.world_size
    require_workable(experiment, processes)
    precision = hardware.best_precision(device) if asked.precision == "auto" else asked.precision
    sync_batchnorm = device.type == "cuda" if asked.sync_batchnorm == "auto" else asked.sync_batchnorm
    graphed = asked.cuda_graph is not False and not why_eager(asked, experiment.method, device)

    compiled = asked.compile
    if compiled == "auto":
        breaks_graph = sync_batchnorm and processes > 1 and not asked.model.freeze_batchnorm
        # Outside a CUDA graph, the guards of compiled code cost a GPU's host more than its kernels save.
        can_pay = not (breaks_graph or asked.model.frozen) and (graphed or device.type == "cpu")
        batch = sum(sampler.size for sampler in (*labeled_samplers(experiment), *unlabeled_samplers(experiment)))
        images = asked.steps * batch // processes
        compiled = can_pay and worth_compiling(backbone.model, backbone.preprocessing.shape, images, device)

    return experiment.with_settings(
        precision=precision,
        sync_batchnorm=sync_batchnorm,
        cuda_graph=graphed,
        compile=compiled,
        workers=asked.workers_on(device),
    )
