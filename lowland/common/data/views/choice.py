"""Picks the loader that makes a run's views."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.settings import DataSettings
from lowland.common.data.table import ImageTable
from lowland.common.data.views.batched import RandAugment
from lowland.common.data.views.device import DeviceViewLoader, ResidentViewLoader, WorkerViewLoader
from lowland.common.data.views.loader import ViewLoader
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
    """Picks the loader. `crops` asks for DomainBed's weak view, and `augmentation` is the objective's."""
    size = preprocessing.size
    data = data.model_copy(update={"image_size": size if isinstance(size, int) else list(size)})
    own = augmentation(data, preprocessing.channels)
    built_in = own is None and data.augment is None
    if built_in and data.strong == "fixmatch":
        if not crops and ResidentViewLoader.fits(len(table.labels), preprocessing):
            return ResidentViewLoader(table, preprocessing, distributed, data, crops)
        if data.views == "device" or (data.views == "auto" and gpu):
            return DeviceViewLoader(table, preprocessing, distributed, data, crops)
    elif data.views == "device":
        raise InputError(
            "Only workers make the views of data.augment, data.strong or this objective. Set data.views=auto."
        )
    if built_in:
        return WorkerViewLoader(table, preprocessing, distributed, data, crops)
    from lowland.common.data.views.augment import PipelineViewLoader, custom_views  # it takes seconds to import

    pipelines = own or custom_views(data.augment or [], RandAugment(data.strong, data.strong_ops, data.cutout))
    return PipelineViewLoader(table, preprocessing, distributed, pipelines)
