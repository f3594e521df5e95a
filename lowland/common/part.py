"""A method is made of parts, and knows them only by their kind."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self, TypeVar, cast

from pydantic import NonNegativeInt
from torch import nn

from lowland.common.context import Counts, Scheduled
from lowland.common.engine.network import DEFAULT_OPTIONS, ForwardOptions, Network
from lowland.common.run_settings import RunSettings
from lowland.utils.settings import Settings

KINDS = ("objective", "auxiliary", "adjustment", "rule", "regularizer", "refiner", "averaging")
STACKING = ("auxiliary", "adjustment")
"""A method has any number of these, and at most one part of each other kind."""

P = TypeVar("P", bound="Part")


class Part(Settings):
    """One part of a method. Its fields are its recipe section, and its methods are its share of a step.

    A part is frozen. What changes from step to step goes in `context.memory`, which is saved with the run.
    """

    kind: ClassVar[str]
    static: ClassVar[bool] = False
    """Whether a CUDA graph can replay it: all that varies with the step comes from `schedule`, and it branches only on
    `context.phase`. It is never inherited."""
    uses_labels: ClassVar[bool] = True
    """An objective that does not is scored by a linear probe, and takes no part that does."""
    uses_unlabeled: ClassVar[bool] = False
    """Whether `batch.weak` holds unlabeled images, where the data has any."""
    needs_strong_views: ClassVar[bool] = False
    """Whether `batch.weak` and `batch.strong` are always filled, if need be from the labeled images."""
    needs_weak_views: ClassVar[bool] = False
    """Whether `batch.weak` is always filled, if need be from the labeled images."""
    needs_second_views: ClassVar[bool] = False
    """Whether `batch.second_weak` and `batch.second_strong` hold those images again, augmented afresh."""
    needs_features: ClassVar[bool] = False
    """Whether each row that its terms get goes on, after the logits, with the features that the head took in."""
    needs_clean_features: ClassVar[bool] = False
    """Whether it calls `clean.logits_and_features`."""
    needs_weights: ClassVar[tuple[str, ...]] = ()
    """What else `context.forward` can run: "ema", as in Mean Teacher, or "initial", as in MIRO."""
    needs_validation: ClassVar[bool] = False
    """Whether the run must have validation images."""
    compares_domains: ClassVar[bool] = False
    """Whether it needs two source domains."""
    adapts: ClassVar[bool] = False
    """Whether under `data.adapt` it reads the held-out domain's views, which then count as a domain."""
    takes_shifts: ClassVar[bool] = False
    """Whether an objective adds `context.shifts` to its logits."""
    takes_all_labeled: ClassVar[bool] = False
    """Whether each batch holds every labeled image."""
    implies: ClassVar[str | None] = None
    """A part that joins it unless the method has one of that kind, as in its paper. It is never inherited."""

    @property
    def image_stride(self) -> int:
        """Where it reads only one in so many images, each process's share of the batch must be a multiple of that."""
        return 1

    def resolve_auto(self, settings: RunSettings) -> Self:
        """Returns itself, or a copy whose values suit the rest of the recipe. Runs when that loads."""
        return self

    def objection(self, method: "Method", settings: RunSettings) -> str | None:
        """Returns an error that says what to change, or None. Runs before a new run starts, and for no stored one."""
        return None

    def build(self, network: Network, counts: Counts) -> tuple[nn.Module, float] | None:
        """Returns a module that the part trains, and a factor on its learning rate. Runs once, before training.

        The module is `context.module`. It runs inside `terms`, in fp32, and an optimizer of its own lowers the loss
        through it. It is saved with the run, and is never perturbed, averaged or exported.

        Args:
            network: Gives sizes: `network.features` for the head's input, and `network.shape_of(layer)`.
            counts: The run's classes, domains, images and steps.

        Returns:
            None for no module. DANN returns `nn.Linear(network.features, counts.domains), 1.0`.
        """
        return None

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        """Returns what varies with the step. Runs first in each step, on the host, and changes nothing.

        Args:
            step: Counted from 0, out of `counts.steps`.
            seed: For this part's draws in this step.

        Returns:
            Numbers or lists of them by name, which become the tensors in `context.scalars`, and one of a few values to
            branch on, which becomes `context.phase`. A ramp returns `{"weight": step / counts.steps}, None`.
        """
        return {}, None

    def clean_options(self, network: Network) -> ForwardOptions:
        """Returns whether the clean pass must run in fp32 or recompute activations. It does if any part asks."""
        return DEFAULT_OPTIONS


class LatePart(Part):
    """A part that sets in during the run."""

    published_step: ClassVar[int]
    share_of_run: ClassVar[float]
    """`auto` is the published step, or this share of the run if that is sooner."""

    from_step: Literal["auto"] | NonNegativeInt = "auto"

    @property
    def first_step(self) -> int:
        return self.published_step if self.from_step == "auto" else self.from_step

    def resolve_auto(self, settings: RunSettings) -> Self:
        first = min(self.published_step, int(self.share_of_run * settings.steps))
        return self.model_copy(update={"from_step": first}) if self.from_step == "auto" else self

    def objection(self, method: "Method", settings: RunSettings) -> str | None:
        if self.first_step < settings.steps:
            return super().objection(method, settings)
        name = next(name for name, part in method.parts.items() if part is self)
        return f"{name}.from_step={self.from_step} is never reached in {settings.steps:,} steps. Lower it, or use auto."


def is_static(part: Part) -> bool:
    return bool(vars(type(part)).get("static"))


@dataclass(frozen=True)
class Method:
    parts: dict[str, Part]
    """By name, in the order in which their losses add up."""

    def of(self, base: type[P]) -> dict[str, P]:
        """The parts of the kind that `base` is of."""
        return {name: cast(P, part) for name, part in self.parts.items() if part.kind == base.kind}

    def one(self, base: type[P]) -> P | None:
        return next(iter(self.of(base).values()), None)

    def declaring(self, need: str) -> list[str]:
        """The names of the parts whose class sets this attribute, such as `needs_features`."""
        return [name for name, part in self.parts.items() if getattr(part, need)]

    @property
    def needs_unlabeled_views(self) -> bool:
        """Whether `batch.weak` is filled even where every image has its label."""
        return bool(self.declaring("needs_strong_views") or self.declaring("needs_weak_views"))

    @property
    def other_weights(self) -> set[str]:
        return {weights for part in self.parts.values() for weights in part.needs_weights}

    @property
    def objective(self) -> Part:
        return cast(Part, self._first("objective"))

    @property
    def rule(self) -> Part | None:
        return self._first("rule")

    @property
    def regularizer(self) -> Part | None:
        return self._first("regularizer")

    @property
    def refiner(self) -> Part | None:
        return self._first("refiner")

    @property
    def averaging(self) -> Part | None:
        return self._first("averaging")

    def unmet_need(self, settings: RunSettings) -> str | None:
        """Returns an error for the first declared need that the recipe does not meet."""
        return next(filter(None, (self._unmet_need(name, part, settings) for name, part in self.parts.items())), None)

    def _unmet_need(self, name: str, part: Part, settings: RunSettings) -> str | None:
        # Without domains, a refiner compares the labeled images with the pseudo-labeled ones.
        has_domains = settings.has_domains or (part.adapts and settings.data.adapt)
        if part.compares_domains and not has_domains and part is not self.refiner:
            return (
                f"method={settings.method} compares domains, and task={settings.task} has none. Use a domaingen recipe."
            )
        if part.uses_labels and not self.objective.uses_labels:
            return f"{name} needs labels, and a self-supervised objective has none. Drop one of the two."
        if part is self.objective and not part.uses_labels and settings.model.frozen:
            return f"{name} trains the trunk alone, and model.frozen the head alone. Drop one of the two."
        if part.kind == "adjustment" and not self.objective.takes_shifts:
            objective = next(name for name, other in self.parts.items() if other is self.objective)
            return f"{objective} takes no logit adjustment. Drop one of the two."
        if settings.cuda_graph is True and not is_static(part):
            return f"cuda_graph=true needs every part to declare static = True, and {name} does not. Set it to auto."
        if unknown := set(part.needs_weights) - {"ema", "initial"}:
            return f"{name} needs the weights {min(unknown)!r}. Write needs_weights as a tuple of 'ema' or 'initial'."
        if "ema" in part.needs_weights and (self.averaging or not settings.ema):
            change = "Drop the averaging part, which takes its place." if self.averaging else "Set ema=0.999."
            return f"{name} needs the moving average of the weights, and this run keeps none. {change}"
        return None

    def _first(self, kind: str) -> Part | None:
        return next((part for part in self.parts.values() if part.kind == kind), None)
