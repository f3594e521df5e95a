"""Picks the loader that makes a run's views."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.settings import DataSettings
from lowland.common.data.table import ImageTable
from lowland.common.data.views.device import DeviceViewLoader
from lowland.common.data.views.loader import ViewLoader
from lowland.common.data.views.resident import ResidentViewLoader, fits
from lowland.common.utils.distributed import DistributedContext
from lowland.common.utils.errors import InputError

if TYPE_CHECKING:
    from lowland.common.data.views.augment import Views


def view_loader(
    table: ImageTable,
    preprocessing: Preprocessing,
    data: DataSettings,
    distributed: DistributedContext,
    gpu: bool,
    crops: bool,
    augmentation: Callable[[DataSettings, int], "Views | None"],
) -> ViewLoader:
    """A weak view is DomainBed's if it `crops`, and otherwise FixMatch's. `augmentation` is the objective's."""
    size, channels = preprocessing.size, preprocessing.channels
    data = data.model_copy(update={"image_size": size if isinstance(size, int) else list(size)})
    own = augmentation(data, channels)
    if data.augment is None and data.strong == "fixmatch" and own is None:
        if not crops and fits(len(table.labels), preprocessing):
            return ResidentViewLoader(table, preprocessing, data.flip, data.strong_ops, distributed)
        if data.views == "device" or (data.views == "auto" and gpu):
            return DeviceViewLoader(table, preprocessing, data, distributed, crops)
    elif data.views == "device":
        raise InputError(
            "Only workers make the views of data.augment, data.strong or this objective. Set data.views=auto."
        )
    from lowland.common.data.views import augment  # it takes seconds to import

    if own is None and data.augment is not None:
        own = augment.custom_views(data.augment, size, augment.rand_augment(data))
    elif own is None:
        weak = (
            augment.crop_and_jitter(size, data.flip, channels)
            if crops
            else [*augment.mirror(data.flip), augment.Shift()]
        )
        own = augment.Views(weak, augment.rand_augment(data), resize_first=not crops)
    return augment.WorkerViewLoader(table, preprocessing, own, distributed)
