"""The confidence below which a run's model gives no label, so that its other labels are as accurate as asked."""

import math

from lowland.common.features.calibration import HeldOut
from lowland.common.features.validation import FEWEST_AT_RANDOM
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils.console import note, warn
from lowland.common.utils.errors import InputError
from lowland.recipes import stored_recipe

EXPORTED_ACCURACIES = 0.8, 0.9, 0.95, 0.98, 0.99


def least_confidence(run: RunFolder, accuracy: float) -> float:
    """Returns the confidence above which labels should be this accurate, by the run's held-out predictions."""
    if not 0 < accuracy < 1:
        raise InputError(f"The accuracy must lie between 0 and 1, as 0.95 does, but is {accuracy}.")
    held_out = _fair_held_out(run)
    images = f"{len(held_out.rows):,} held-out images"
    if (least := held_out.least_confidence(accuracy)) is None:
        warn(
            f"The {images} of {run.path} support an accuracy of {accuracy} at no confidence. "
            "Lower the accuracy, or label more images."
        )
        return math.inf
    kept = (held_out.confidence >= least).mean()
    note(f"Abstaining below a confidence of {least:.3f}, which keeps {kept:.0%} of {images}.")
    return least


def thresholds(run: RunFolder) -> dict[str, float]:
    """Returns the least confidence for each usual accuracy that the run can promise."""
    try:
        held_out = _fair_held_out(run)
    except InputError:
        return {}
    found = {str(accuracy): held_out.least_confidence(accuracy) for accuracy in EXPORTED_ACCURACIES}
    return {accuracy: least for accuracy, least in found.items() if least is not None}


def _fair_held_out(run: RunFolder) -> HeldOut:
    """Returns the run's held-out predictions. It refuses any that are no fair sample of the images to come."""
    if not (held_out := run.read_held_out()):
        raise InputError(
            f"--accuracy needs held-out predictions, and {run.path} has none. Train with labeled images in data.val or "
            "data.test. For a frozen recipe, two labels in each class are enough."
        )
    has_domains = stored_recipe(run).settings.task == "domaingen" and len((run.read_split() or {})["domains"]) > 1
    if has_domains and held_out.new_domains is None:
        raise InputError(
            f"{run.path} is for new domains, but held none out, so it cannot tell how right it is in one. Train with "
            "data.test_domain, or by domaingen/dinov2. For the training domains alone, use an ssl recipe."
        )
    if held_out.suggested:
        raise InputError(
            f"Labeled images of {run.path} were picked by a model, so they cannot tell how right it is on others. Go "
            f"on in `lowland label` until {FEWEST_AT_RANDOM} images that it picked at random have a label, or name "
            "random labeled images in data.val. Then train again."
        )
    return held_out
