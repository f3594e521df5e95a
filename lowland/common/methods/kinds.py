"""The kinds of part that are not losses. A method has at most one of each."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from lowland.common.context import Context, Counts, Memory
from lowland.common.data.batches import Batch
from lowland.common.engine.average import Average
from lowland.common.engine.network import Network
from lowland.common.engine.optimizer import Optimizer, build_optimizer
from lowland.common.methods.closure import CleanPass, LossClosure, Penalty
from lowland.common.objective import PseudoLabels
from lowland.common.part import Method, Part
from lowland.common.run_settings import RunSettings


class Rule(Part):
    """Picks where the gradient of the loss is taken."""

    kind = "rule"
    uses_labels = False

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        """Returns what the optimizer follows. Runs once a step, may update `context.memory`, and writes to no weight.

        Args:
            closure: The sum of the objective and the auxiliary losses, with its targets fixed.
            context: This part's memory and scalars.

        Returns:
            [P], over the trainable weights. SAM returns `closure.gradient(self.rho * unit(closure.ascent_grad()))`.
        """
        raise NotImplementedError

    def optimizer(self, network: Network, settings: RunSettings, memory: Memory) -> Optimizer:
        """Returns the model's optimizer. Runs once. `memory` is the one that `gradient` will find in its context."""
        return build_optimizer(network, settings.optimizer, settings.steps)

    def noise_variance(self, counts: Counts, memory: Memory) -> Tensor | float:
        """Returns the variance of each weight's random perturbation over the number of draws, for `track_curvature`."""
        return 0.0


class Regularizer(Part):
    """A penalty whose gradient is taken at the weights themselves, whatever the rule."""

    kind = "regularizer"
    uses_labels = False

    def penalty(self, clean: CleanPass, context: Context) -> Penalty:
        """Returns the step's penalty. Runs once a step, before the losses, and may update `context.memory`.

        Args:
            clean: `clean.logits` is [N, C] with its graph, and `clean.at(perturbation)` the same at other weights.
            context: This part's memory and scalars.

        Returns:
            What is logged under the part's name. `Penalty(self.weight, clean.logits.square().mean())` decays logits.
        """
        raise NotImplementedError


class RefinerOutput(NamedTuple):
    """What a refiner made of a batch before the model's step, kept for its own step after it."""

    relabeled: Batch
    """What the model trains on."""
    batch: Batch
    logits: Tensor
    """The logits of the refiner's network, with their graph."""


class Relabeler(ABC):
    """A refiner's network in training."""

    optimizer: Optimizer
    """It is saved with the run, with its network."""

    @abstractmethod
    def relabel(self, batch: Batch, context: Context) -> RefinerOutput:
        """Returns the batch with distributions [L, C] for labels. Runs once a step, before every loss."""

    @abstractmethod
    def learn(self, output: RefinerOutput, pseudo_labels: PseudoLabels | None, context: Context) -> None:
        """Takes the refiner's own step. Runs after the model's, so `context.network` has its new weights."""


class MakeNetwork(Protocol):
    def __call__(self, name: str | None, frozen: bool = False) -> Network:
        """Builds a model from a name like `model.name`. None is the run's own architecture.

        A `frozen` one is a head on cached features. Its model takes the images' rows in place of the images.
        """


class Refiner(Part):
    """Trains a second network that makes the labels soft."""

    kind = "refiner"

    def start(self, make_network: MakeNetwork, method: Method, settings: RunSettings, domains: list[str]) -> Relabeler:
        """Returns what relabels each batch. Runs once, before training.

        Args:
            make_network: Builds the refiner's network.
            method, settings: The rest of the recipe.
            domains: The names of the tensors in `batch.labeled`.
        """
        raise NotImplementedError


class Averaging(Part):
    """Averages the weights over steps, in place of `ema`."""

    kind = "averaging"
    uses_labels = False
    last_step_wins: ClassVar[bool] = True
    """Whether the run's result is the average after the last step, whatever the validation accuracy."""

    @property
    def needs_constant_rate(self) -> bool:
        """Whether it sets `optimizer.schedule=constant`, which its key `constant_rate` turns off."""
        return False

    def start(self, model: nn.Module) -> Average:
        """Returns what follows `model`, which it must not change. Runs once, before training."""
        raise NotImplementedError
