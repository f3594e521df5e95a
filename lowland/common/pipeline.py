"""A run is a sequence of stages: read, split, [embed, fit a head], [train], calibrate, finish."""

from lowland.common.experiment import Experiment
from lowland.common.recipe import Recipe
from lowland.common.runs.result import Result
from lowland.common.stages.backbone import first_backbone
from lowland.common.stages.begin import Run, announce, begun, explaining_faults, read
from lowland.common.stages.calibrate import calibrate
from lowland.common.stages.embed import embed_images
from lowland.common.stages.finish import finish, score
from lowland.common.stages.folds import cross_validate
from lowland.common.stages.head import fit_head
from lowland.common.stages.provenance import draw_unseen
from lowland.common.stages.settle import settle
from lowland.common.stages.train import build_loop, train


def run_stages(recipe: Recipe, run: Run) -> Result:
    """Takes a new or a stopped run to its result. Every process goes through it, and only the main one writes."""
    distributed = run.distributed
    table = read(recipe, run)
    experiment = Experiment(recipe, table, run.stored.split) if run.stored else draw_unseen(recipe, table)
    backbone = first_backbone(experiment, run.device, distributed, run.checkpoint)
    experiment = settle(experiment, backbone, distributed)
    announce(experiment, recipe, run)

    with explaining_faults(experiment, run):
        embedded = embed_images(experiment, backbone, distributed, resuming=bool(run.checkpoint))
        if experiment.fits_head and not run.checkpoint:
            experiment = fit_head(experiment, backbone, embedded, distributed)
        loop = None
        if experiment.settings.steps:
            loop = build_loop(experiment, backbone, embedded, distributed, run.checkpoint)

        # Nothing is written before this, so bad input leaves no run behind.
        with begun(experiment, backbone, run) as journal:
            outcome = train(loop, backbone, journal) if loop else score(experiment, backbone, embedded, run, journal)
            folds = cross_validate(experiment, backbone, embedded, distributed)
            calibration = calibrate(experiment, backbone, embedded, folds, distributed)
            return finish(experiment, backbone, outcome, folds, calibration, run, journal)
