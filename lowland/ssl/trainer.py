"""The FixMatch trainer, for few labels.

A step draws `batch_size` labeled images, and `data.unlabeled_ratio` times as many unlabeled ones. A weak view is a flip
and a shift, and a strong one adds RandAugment. In `common/step.py`, the objective then teaches the strong views what
the model says of the weak ones (`fixmatch.py`), and IAM adds its penalty (`common/methods/iam.py`).
"""

from lowland.common.data.batches import InfiniteSampler, ViewLoader
from lowland.common.data.loaders import view_loader
from lowland.common.run_settings import RunSettings
from lowland.common.trainer import Trainer
from lowland.data.images import Rows
from lowland.data.preprocessing import Preprocessing
from lowland.models.scoring import Answers, accuracy
from lowland.ssl.protocol import draw_split
from lowland.utils.distributed import DistributedContext


class FixMatchTrainer(Trainer):
    settings_class = RunSettings
    selection = "validation"
    draw_split = staticmethod(draw_split)

    def by_domain(self, rows: Rows) -> dict[str, Rows]:
        return {"": rows}

    def labeled_samplers(self) -> list[InfiniteSampler]:
        return [self.labeled_sampler(self.split.labeled)]

    def unlabeled_samplers(self) -> list[InfiniteSampler]:
        return [self.unlabeled_sampler(self.unlabeled)] if self.loads_unlabeled else []

    def view_loader(self, preprocessing: Preprocessing, distributed: DistributedContext, gpu: bool) -> ViewLoader:
        own = self.objective.augmentation
        return view_loader(self.table, preprocessing, self.settings.data, distributed, gpu, own, crops=False)

    def scored_sets(self) -> dict[str, Rows]:
        return {role: rows for role, rows in (("val", self.split.val), ("test", self.split.test)) if len(rows)}

    def validation_accuracy(self, answers: Answers) -> float | None:
        return accuracy(answers["val"]) if "val" in answers else None
