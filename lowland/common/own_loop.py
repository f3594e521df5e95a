"""IAM and SFT for a user's own training loop. They run the code of the parts `iam`, `sft` and `sam`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lowland.common.context import Counts, Memory
from lowland.common.data.batches import Batch
from lowland.common.engine.network import Network, ParallelConfig
from lowland.common.engine.optimizer import Optimizer, OptimizerSettings, Stability
from lowland.common.engine.passes import Pass
from lowland.common.methods.closure import CleanPass, LossClosure
from lowland.common.methods.iam import Iam
from lowland.common.methods.inconsistency import PerturbationSearch, PerturbationSettings
from lowland.common.methods.rules.sam import Sam
from lowland.common.methods.sft import Sft, SftRelabeler
from lowland.common.objective import Goal
from lowland.common.part_runner import context_of
from lowland.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.utils.hardware import HALVES, Precision
from lowland.utils.messages import InputError
from lowland.utils.meter import Meter
from lowland.utils.randomness import seed_for, step_seed

Inputs = Tensor | Mapping[str, Any]
"""A batch of images, or the keyword arguments of a model."""


class _ByRows(nn.Module):
    """Runs a model on some rows of a batch, and returns its logits. A pass can cut and join rows, but no dict."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # A wrapper would exchange gradients in the midst of our passes, or compile again for each.
        while isinstance(model, DistributedDataParallel | DataParallel) or hasattr(model, "_orig_mod"):
            model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
        self.model = model
        self.inputs: Inputs = {}

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.empty(0)).device

    def rows_of(self, inputs: Inputs) -> Tensor:
        """Takes a new batch, and returns the numbers of its rows."""
        if not isinstance(inputs, Tensor | Mapping):
            raise InputError(f"Give a tensor of images or a dict of the model's arguments, and no {type(inputs)}.")
        if any(weight.requires_grad and weight.element_size() < 4 for weight in self.parameters()):
            raise InputError("Half precision rounds a perturbation away. Keep the weights in fp32, and use autocast.")
        self.inputs = inputs
        return torch.arange(len(_first_of(inputs)), device=_first_of(inputs).device)

    def forward(self, rows: Tensor) -> Tensor:
        run = getattr(self.model, "_original_forward", self.model)  # Accelerate wraps it in an autocast of its own
        if isinstance(self.inputs, Tensor):
            outputs = run(self.inputs[rows])
        else:
            outputs = run(
                **{key: each[rows] if _has_rows(each, self.inputs) else each for key, each in self.inputs.items()}
            )
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            raise InputError("The model must return logits of shape [N, C], by themselves or under the name `logits`.")
        return logits


def _first_of(inputs: Inputs) -> Tensor:
    """Returns the first tensor of a batch, which has a row for each image."""
    values = [inputs] if isinstance(inputs, Tensor) else inputs.values()
    return next(each for each in values if isinstance(each, Tensor) and each.ndim)


def _has_rows(value: Any, inputs: Inputs) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == _first_of(inputs).shape[:1]


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Each pass sets its own precision. The cache would hand it weights that were cast in another."""
    return torch.autocast(device.type, enabled=False, cache_enabled=False)


def _all_processes() -> DistributedContext:
    if not dist.is_initialized():
        return SINGLE_PROCESS
    return DistributedContext(dist.get_rank(), dist.get_world_size(), cpu_group=dist.group.WORLD)


def local_inconsistency(model: nn.Module, images: Inputs, rho: float = 0.1, steps: int = 1) -> Tensor:
    """The local inconsistency S of `model` on `images`, as a scalar that carries a gradient.

    `model` is any module that returns logits of shape [N, C]. It runs in the mode that it is in, and its weights,
    buffers and `.grad` fields stay as they are. `rho` is the radius, and `steps` the number of power iterations.
    The start of the search is drawn from torch's global generator, as a dropout mask is.
    """
    settings, by_rows = PerturbationSettings(rho=float(rho), steps=steps), _ByRows(model)
    seed = int(torch.randint(2**62, (), device="cpu"))
    wants_graph = torch.is_grad_enabled()
    # The search needs gradients even when the caller only wants the number.
    with torch.inference_mode(False), torch.set_grad_enabled(wants_graph), _without_autocast(by_rows.device):
        clean = Pass(Network(by_rows), [by_rows.rows_of(images)], seed_for(seed, "masks"), update_statistics=False)
        return PerturbationSearch(settings, clean, seed).inconsistency()


class IAM:
    """IAM's penalty β S, to add to a loss: `cross_entropy(model(images), labels) + iam(unlabeled)`.

    Args:
        with_pseudo_labels: Whether the loss learns from unlabeled images too, in which case `beta="auto"` caps β S.
        total_steps: The number of calls in the whole training, which `halve_rho_at` needs.
        perturbation: With `shared`, all processes find one perturbation together. With `local`, each finds its own.
        settings: Those of the part `iam`: rho, beta, steps, noise, subsample, carry and halve_rho_at.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        with_pseudo_labels: bool = False,
        total_steps: int | None = None,
        perturbation: Literal["shared", "local"] = "shared",
        seed: int = 0,
        **settings: Any,
    ) -> None:
        self._part, self._model = Iam(**settings), _ByRows(model)
        if self._part.halve_rho_at and (self._part.rho == "auto" or not total_steps):
            raise InputError("halve_rho_at needs a number for rho, and total_steps.")
        if perturbation not in ("shared", "local"):
            raise InputError(f"perturbation is 'shared' or 'local', and not {perturbation!r}.")
        self._counts, self._seed = Counts(0, 0, 0, 0, steps=total_steps or 1), seed
        self._with_pseudo_labels, self._is_shared = with_pseudo_labels, perturbation == "shared"
        self._step, self._memory = 0, dict[str, Tensor]()
        self.metrics: dict[str, Tensor] = {}
        """What a run would log of the last call, such as `inconsistency/S`."""

    def __call__(self, inputs: Inputs) -> Tensor:
        """Returns β S. It changes no weight, buffer or `.grad`. Without gradients enabled, it only measures."""
        trains = torch.is_grad_enabled()
        distributed = _all_processes() if self._is_shared and trains else SINGLE_PROCESS
        with torch.inference_mode(False), torch.enable_grad(), _without_autocast(self._model.device):
            network = Network(self._model, parallel=ParallelConfig(distributed))
            memory, meter = Memory(network.device), Meter(network.device)
            memory.load_state_dict(self._memory)
            if len(memory.get("direction", ())) != network.size:  # layers have been frozen or thawed
                memory.pop("direction", None)
            shared = {"memory": memory, "meter": meter, "objective_uses_unlabeled": self._with_pseudo_labels}
            context = context_of(self._part, "iam", self._seed, self._step, self._counts, network, **shared)
            seed, rows = step_seed(self._seed, "step", self._step), self._model.rows_of(inputs)
            clean = CleanPass(network, [rows], seed, update_statistics=False)
            penalty = self._part.penalty(clean, context)
            clean.cache.clear()  # its entries point back at the pass, and that circle would keep the batch alive
        self.metrics = meter.means()
        if not trains:
            return penalty.weight * penalty.loss.detach()
        self._step, self._memory = self._step + 1, memory.state_dict()

        # The gradient is taken here, and handed on by a term that is linear in the weights and has the value 0.
        # The caller's processes will average it, where the engine's would add up their shares.
        assert penalty.gradient is not None
        weights, uphill = list(network.weights.values()), network.unflatten(distributed.world_size * penalty.gradient)
        with _without_autocast(network.device):
            of_clean = torch.autograd.grad(penalty.loss, weights, allow_unused=True)
        pieces = zip(weights, of_clean, uphill, strict=True)
        linear = torch.stack([(weight * (own + other)).sum() for weight, own, other in pieces if own is not None]).sum()
        return penalty.weight * (penalty.loss.detach() + (linear - linear.detach()))

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "memory": dict(self._memory)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step, self._memory = state["step"], dict(state["memory"])


class _UsersOptimizer(Optimizer):
    def __init__(self, network: Network, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(network, OptimizerSettings(), steps=1)
        self.optimizer = optimizer

    def restart(self) -> None:
        raise NotImplementedError("SFT never restarts an optimizer.")

    def stability(self, step: int) -> Stability:
        raise NotImplementedError("Only a run tracks curvature.")

    def _update(self, gradient: Tensor, lr: Tensor, skip: Tensor) -> None:
        if not skip:
            for weight, piece in zip(self.network.weights.values(), self.network.unflatten(gradient), strict=True):
                weight.grad = piece
            self.optimizer.step()
            self.optimizer.zero_grad()


class SFT:
    """Self-feedback training: a SAM step of `model` on the soft labels of `refiner`, and then a step of `refiner`.

    Args:
        sam_rho: The radius of SAM's step.
        settings: Those of the part `sft`: alpha, lambda1, lambda2, rho, targets, train_on and every.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        refiner: nn.Module,
        refiner_optimizer: torch.optim.Optimizer,
        *,
        sam_rho: float = Sam().rho,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        self._part, self._sam, self._seed, self._step = Sft(**settings), Sam(rho=sam_rho), seed, 0
        if self._part.frozen:
            raise InputError("`frozen` needs a run's cache of features. Freeze the layers of your refiner yourself.")
        self._models, self._optimizers = (_ByRows(model), _ByRows(refiner)), (optimizer, refiner_optimizer)
        own, refiners = ({each for each in module.parameters() if each.requires_grad} for module in self._models)
        if own & refiners:
            raise InputError("The model and the refiner share trainable weights. Make the refiner with copy.deepcopy.")
        for weights, each in zip((own, refiners), self._optimizers, strict=True):
            if weights.isdisjoint(weight for group in each.param_groups for weight in group["params"]):
                raise InputError("Each optimizer must hold weights of the network before it in the arguments.")
        self._loss_scales: list[dict[str, Tensor]] = [{}, {}]
        self._is_synchronized = False

    def step(self, batches: Sequence[tuple[Inputs, Tensor]]) -> dict[str, Tensor]:
        """Updates both networks on a batch of inputs and class indices from each domain. Returns what a run logs."""
        distributed, sizes = _all_processes(), [len(labels) for _, labels in batches]
        inputs = _joined([inputs for inputs, _ in batches])
        rows, _ = (each.rows_of(inputs) for each in self._models)
        labels = torch.cat([distributed.all_gather(labels).flatten() for _, labels in batches])
        model, refiner = optimizers = self._optimizers_now(distributed)
        network, meter = model.network, Meter(model.network.device)

        rest = {"memory": Memory(network.device), "meter": meter, "lr": torch.ones(())}
        counts, names = Counts(0, 0, 0, 0, domains=len(batches)), list(map(str, range(len(batches))))
        context = context_of(self._part, "sft", self._seed, self._step, counts, network, **rest)
        rho = self._sam.rho if self._part.rho is None else self._part.rho
        relabeler = SftRelabeler(self._part, rho, refiner, names, sees_weak=False)
        with _without_autocast(network.device):
            refined = relabeler.relabel(Batch(list(rows.split(sizes)), labels, [], [], rows[:0]), context)
            soft = refined.relabeled
            goal = Goal(soft.labeled, lambda logits: {"labeled": nn.functional.cross_entropy(logits, soft.labels)})
            clean = CleanPass(network, soft.labeled, step_seed(self._seed, "step", self._step))
            closure = LossClosure(clean, {"erm": goal}, sizes[0])
            gradient, terms = closure.whole_gradient(partial(self._sam.gradient, closure, context))
            meter.add("loss/labeled", terms["labeled"])
            model.step(gradient, terms["labeled"], context.lr)
            relabeler.learn(refined, None, context)
        self._step += 1
        if network.precision == "fp16":
            self._loss_scales = [each.network.loss_scale.state_dict() for each in optimizers]
        return meter.means()

    def state_dict(self) -> dict[str, Any]:
        """Holds neither the networks nor their optimizers, which you save as usual."""
        return {"step": self._step, "loss_scales": self._loss_scales}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step, self._loss_scales = state["step"], state["loss_scales"]

    def _optimizers_now(self, distributed: DistributedContext) -> list[Optimizer]:
        """Wraps the networks as they are now, since the caller may have moved them, or changed the precision."""
        kind, optimizers = self._models[0].device.type, list[Optimizer]()
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        precision = cast(Precision, next((name for name, half in HALVES.items() if half == dtype), "fp32"))
        for model, optimizer, scale in zip(self._models, self._optimizers, self._loss_scales, strict=True):
            network = Network(model, precision, parallel=ParallelConfig(distributed))
            if scale and precision == "fp16":
                network.loss_scale.load_state_dict(scale)
            if distributed.launched and not self._is_synchronized:  # as DistributedDataParallel does
                for tensor in model.state_dict().values():
                    dist.broadcast(tensor, 0)
            optimizers.append(_UsersOptimizer(network, optimizer))
        self._is_synchronized = True
        return optimizers


def _joined(batches: Sequence[Any]) -> Inputs:
    if not isinstance(batches[0], Mapping):
        return torch.cat(list(batches))
    with_rows = [key for key, value in batches[0].items() if _has_rows(value, batches[0])]
    return {**batches[0]} | {key: torch.cat([each[key] for each in batches]) for key in with_rows}
