"""A step's loss as a function of the weights: which passes its goals share, and which backward passes."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowland.common.engine.network import DEFAULT_OPTIONS, ForwardOptions, Network, Outputs
from lowland.common.engine.passes import Pass, ascent_grad
from lowland.common.objective import Goal, Terms
from lowland.common.utils.errors import InputError
from lowland.common.utils.randomness import seed_for


class CleanPass(Pass):
    """The model as it is, on the objective's `clean_views`. All parts share it, and it runs only when asked."""

    def __init__(
        self,
        network: Network,
        views: Sequence[Tensor],
        step_seed: int,
        options: ForwardOptions = DEFAULT_OPTIONS,
        predictions: Callable[[Tensor], Tensor] = lambda logits: logits,
    ) -> None:
        super().__init__(network, views, seed_for(step_seed, "clean"), options=options)
        self.step_seed = step_seed
        self.predictions = predictions
        self.cache: dict[Hashable, Any] = {}
        """For work that several parts want, and the first of them does."""


class Penalty(NamedTuple):
    """The step follows `weight` times the sum of the gradient of `loss` and `gradient`."""

    weight: float
    loss: Tensor
    """A scalar, which is logged. Its graph goes through the outputs of a pass."""
    gradient: Tensor | None = None
    """[P], a part of the gradient that has been taken already."""
    on_clean_pass: bool = True
    """Whether the graph of `loss` is that of `clean.logits`."""


class LossClosure:
    """One batch's loss around the current weights. A rule may evaluate it any number of times."""

    def __init__(
        self,
        clean: CleanPass,
        goals: Mapping[str, Goal],
        batch_size: int,
        modules: Mapping[str, Network] | None = None,
        penalties: Mapping[str, Penalty] | None = None,
    ) -> None:
        """Each mapping is by the part's name, and the objective's goal comes first."""
        self.clean = clean
        self.network = clean.network
        self.batch_size = batch_size
        self._goals = goals
        self._modules = modules or {}
        self._penalties = penalties or {}
        self._pass_of = _share_passes(clean, goals)
        self._passes = list(dict.fromkeys(self._pass_of.values()))
        self.forward = self._passes[0]
        """The objective's pass."""
        self.last_terms: Terms = {}
        """Where the whole loss was last evaluated."""
        self.module_gradients: dict[str, Tensor] = {}
        """Likewise."""

    def gradient(self, perturbation: Tensor | None = None, terms: Collection[str] | None = None) -> Tensor:
        """Returns the gradient [P] of the loss, over all processes. It takes a forward and a backward pass.

        Args:
            perturbation: What is added to the weights, shaped as the result of `ascent_grad`.
            terms: The names of the terms to take, as they are logged. None takes all.
        """
        return self.network.gradient(self.loss(self._outputs(perturbation), terms))

    def ascent_grad(self, perturbation: Tensor | None = None, terms: Collection[str] | None = None) -> Tensor:
        """Likewise, to build a perturbation from: [P], or [micro-batches, P] under `perturbation=local`."""
        return ascent_grad(self._passes, partial(self.loss, terms=terms), perturbation)

    def loss(self, outputs: Mapping[Pass, Outputs], terms: Collection[str] | None = None) -> Tensor:
        found = self._terms(outputs)
        if terms is not None:
            return total({name: found[name] for name in terms})
        self.last_terms, loss = {name: term.detach() for name, term in found.items()}, total(found)
        for name, module in self._modules.items():
            pieces = torch.autograd.grad(loss, list(module.weights.values()), retain_graph=True, materialize_grads=True)
            self.module_gradients[name] = module.flatten(pieces)
        return loss

    def whole_gradient(self, rule: Callable[["LossClosure"], Tensor] | None) -> tuple[Tensor, Terms]:
        """The rule's gradient plus the penalty's, and the terms of both. It holds no graph longer than it must."""
        weighted = {name: penalty.weight * penalty.loss for name, penalty in self._penalties.items()}
        with_graph = [term for term in weighted.values() if term.requires_grad]
        on_clean_pass = all(penalty.on_clean_pass for penalty in self._penalties.values())
        if not rule and self.forward is self.clean and on_clean_pass:  # one backward pass serves both
            gradient = self.network.gradient(sum(with_graph, self.loss(self._outputs(None))))
        else:
            of_penalties = [self.network.gradient(term) for term in with_graph]
            if rule or self.forward is not self.clean:
                self.clean.forget_graph()
            gradient = rule(self) if rule else self.gradient()
            for of_penalty in of_penalties:
                gradient += of_penalty
        for penalty in self._penalties.values():
            if penalty.gradient is not None:
                gradient.add_(penalty.gradient, alpha=penalty.weight)

        if not self.last_terms:  # the rule took only some of them
            self.loss(self._outputs(None))
        if self.network.keeps_statistics and not (self.clean.has_run_unperturbed or self.forward.has_run_unperturbed):
            with torch.no_grad():  # a rule that only ever perturbs would leave BatchNorm's statistics behind
                self.forward.run(None)
        return gradient, weighted | self.last_terms

    def _outputs(self, perturbation: Tensor | None) -> dict[Pass, Outputs]:
        if perturbation is not None:
            return {each: each.run(perturbation) for each in self._passes}
        outputs = {each: each.graph for each in self._passes}
        for each in self._passes:
            each.forget_graph()  # the backward pass will use it up
        return outputs

    def _terms(self, outputs: Mapping[Pass, Outputs]) -> Terms:
        found = []
        for part, goal in self._goals.items():
            forward = self._pass_of[part]
            by_layer = dict(zip((None, *forward.options.layers), outputs[forward], strict=True))
            inputs = [_rows_of(goal.views, forward, by_layer[layer]) for layer in (None, *goal.layers)]
            found += [(part, name, term) for name, term in goal.terms(*inputs).items()]
        for part, name, term in found:
            if not isinstance(term, Tensor) or term.ndim:
                raise InputError(f"The term '{name}' of {part} must be a scalar tensor. Take its mean or its sum.")
        uses = Counter([*(name for _, name, _ in found), *self._penalties, "total"])
        return {name if uses[name] == 1 else f"{part}/{name}": term for part, name, term in found}


def total(terms: Terms) -> Tensor:
    return torch.stack(list(terms.values())).sum()


def _share_passes(clean: CleanPass, goals: Mapping[str, Goal]) -> dict[str, Pass]:
    """Each goal reads the pass of the first that has all its views."""
    hosts = {
        name: next(host for host in goals if set(map(id, goal.views)) <= set(map(id, goals[host].views)))
        for name, goal in goals.items()
    }
    passes: dict[str, Pass] = {}
    for host in dict.fromkeys(hosts.values()):
        layers = dict.fromkeys(layer for name in goals if hosts[name] == host for layer in goals[name].layers)
        views, options = goals[host].views, ForwardOptions(layers=tuple(layers))
        if passes:
            passes[host] = Pass(clean.network, views, seed_for(clean.step_seed, "loss", host), False, options)
        elif _same(views, clean.views) and not layers:
            passes[host] = clean
        else:
            due = not (_same(views, clean.views) and clean.has_run_unperturbed)
            passes[host] = Pass(clean.network, views, seed_for(clean.step_seed, "loss"), due, options)
    return {name: passes[host] for name, host in hosts.items()}


def _rows_of(views: Sequence[Tensor], forward: Pass, output: Tensor) -> Tensor:
    if _same(views, forward.views):
        return output
    by_view = dict(zip(map(id, forward.views), output.split(forward.rows), strict=True))
    return torch.cat([by_view[id(view)] for view in views] or [output[:0]])


def _same(views: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return len(views) == len(others) and all(map(is_, views, others))
