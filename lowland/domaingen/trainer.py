"""The DomainBed trainer, for domains that a model has never seen.

A step draws `batch_size` labeled images from each source domain, with a random crop and color jitter. In
`common/step.py`, SFT's refiner makes their labels soft (`common/methods/sft.py`), losses such as CORAL compare the
domains (`objectives/`), and a rule such as SAM picks where the gradient is taken. The source domains select the step.
"""

from lowland.common.data.batches import InfiniteSampler, ViewLoader
from lowland.common.data.loaders import view_loader
from lowland.common.trainer import Trainer
from lowland.data.benchmarks import recognize
from lowland.data.images import Rows
from lowland.data.preprocessing import Preprocessing
from lowland.domaingen import protocol
from lowland.domaingen.settings import DomainSettings
from lowland.models.scoring import Answers, mean_accuracy, of_role
from lowland.utils.distributed import DistributedContext


class DomainBedTrainer(Trainer):
    settings_class = DomainSettings
    selection = "source"
    draw_split = staticmethod(protocol.draw_split)  # type: ignore[assignment]

    @property
    def dataset(self) -> str:
        return recognize(self.table, protocol.domains_of(self.table)) or self.table.name

    def by_domain(self, rows: Rows) -> dict[str, Rows]:
        return protocol.by_domain(self.table, rows)

    def labeled_samplers(self) -> list[InfiniteSampler]:
        return [self.labeled_sampler(rows, domain) for domain, rows in self.by_domain(self.split.labeled).items()]

    def unlabeled_samplers(self) -> list[InfiniteSampler]:
        domains = self.by_domain(self.unlabeled) if self.loads_unlabeled else {}
        return [self.unlabeled_sampler(rows, domain) for domain, rows in domains.items()]

    def view_loader(self, preprocessing: Preprocessing, distributed: DistributedContext, gpu: bool) -> ViewLoader:
        own = self.objective.augmentation
        return view_loader(self.table, preprocessing, self.settings.data, distributed, gpu, own, crops=True)

    def scored_sets(self) -> dict[str, Rows]:
        """Each domain is scored apart. `oracle` is the held-out domain's "out" part, which only reports select by."""
        return {
            f"{role}/{domain}" if domain else role: rows
            for role in ("val", "test", "oracle")
            for domain, rows in self.by_domain(getattr(self.split, role)).items()
            if len(rows)
        }

    def validation_accuracy(self, answers: Answers) -> float | None:
        """Every source domain counts the same, whatever its size."""
        return mean_accuracy(of_role(answers, "val"))
