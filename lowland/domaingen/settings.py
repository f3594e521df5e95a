"""The keys whose meaning, default or search range is DomainBed's. Those with no docstring keep their meaning."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lowland.common.engine.optimizer import DecayOn, LrSchedule, OptimizerName, OptimizerSettings
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Around, Decay, Fraction, OneOf, Power, Range
from lowland.data.settings import DataSettings, ImageSize
from lowland.models.settings import ModelSettings
from lowland.utils.settings import Name, Role

LR_RANGE = Power(10, -5, -3.5)
MNIST_RANGES: dict[str, Range] = {
    "optimizer.lr": Power(10, -4.5, -2.5),
    "optimizer.weight_decay": OneOf((0.0,)),
    "batch_size": Power(2, 3, 9),
    "model.dropout": OneOf((0.0,)),
}


class DomainData(DataSettings):
    usual_layout = "domain/class"

    labels: PositiveInt | None = None
    """Keeps this many labels in each source domain, and hides the rest. `null` keeps all labels."""
    val: Fraction | None = 0.2
    """The fraction of each domain in its "out" part, which selects the model. `null` trains on all, and takes the
    last step."""
    test: Fraction | None = 0.1
    """With no domain held out, the fraction of each domain's "in" part that is kept for testing."""
    image_size: ImageSize = 224
    test_domain: Annotated[Name | Annotated[list[Name], Field(min_length=1)] | None, Role.SOUP] = None
    """The domain to hold out, or a list of them. `null` trains on all, and in a sweep holds out each in turn."""
    adapt: Annotated[bool, Role.SOUP] = False
    """Whether to train on a new domain's images too, without their labels. The new domain is `data.test_domain`. With
    none held out, it is the images in `data.unlabeled`."""

    @property
    def test_domains(self) -> list[str]:
        return [self.test_domain] if isinstance(self.test_domain, str) else sorted(set(self.test_domain or []))

    @property
    def target_domains(self) -> list[str]:
        return self.test_domains if self.adapt else []


class DomainModel(ModelSettings):
    dropout: Annotated[Decay, OneOf((0.0, 0.1, 0.5))] = 0.0


class DomainOptimizer(OptimizerSettings):
    name: OptimizerName = "adam"
    lr: Annotated[PositiveFloat, LR_RANGE] = 5e-5
    weight_decay: Annotated[NonNegativeFloat, Power(10, -6, -2)] = 0.0
    decay_on: DecayOn = "all"
    schedule: LrSchedule = "constant"


class DomainSettings(RunSettings):
    has_domains = True

    steps: NonNegativeInt = 5001
    batch_size: Annotated[PositiveInt, Power(2, 3, 5.5)] = 32
    """The number of labeled images in a step, from each source domain."""
    ema: Decay | None = None
    evaluate_every: PositiveInt | None = 300
    data: DomainData
    model: DomainModel = DomainModel()
    optimizer: DomainOptimizer = DomainOptimizer()

    def search_ranges(self) -> dict[str, Range]:
        if self.data.make:
            return MNIST_RANGES
        # DomainBed's rates suit a pretrained ResNet-50 under Adam, and would all be far too low for some recipes.
        return {} if LR_RANGE.low <= math.log10(self.optimizer.lr) <= LR_RANGE.high else {"optimizer.lr": Around(3)}

    def objection(self) -> str | None:
        if self.data.folds and self.data.test_domains:
            return "Both the folds and data.test_domain say what to test on. Drop one of them."
        return super().objection()
