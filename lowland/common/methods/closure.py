"""A step's loss as a function of the weights: which passes its goals share, and which backward passes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial, reduce
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowland.common.engine.network import DEFAULT_OPTIONS, ForwardOptions, Network, Outputs, norm
from lowland.common.engine.passes import Pass, PassByView, ascent_grad, joined
from lowland.common.objective import Goal, Terms
from lowland.utils.messages import InputError, suggest
from lowland.utils.randomness import seed_for

Place = tuple[str, int]
"""A part's name, and 0 for its goal or 1 for that goal's `apart`."""


class CleanPass(Pass):
    """The model as it is, on the objective's `clean_views`. All parts share it, and it runs only when asked."""

    def __init__(
        self,
        network: Network,
        views: Sequence[Tensor],
        step_seed: int,
        options: ForwardOptions = DEFAULT_OPTIONS,
        predictions: Callable[[Tensor], Tensor] = lambda logits: logits,
        companions: Sequence[Tensor] = (),
        keeps_graph: bool = False,
        update_statistics: bool = True,
    ) -> None:
        """With `keeps_graph`, its first run also serves the loss, even if that run was asked for constants."""
        super().__init__(network, views, seed_for(step_seed, "clean"), update_statistics, options, companions)
        self.keeps_graph = keeps_graph
        self.step_seed = step_seed
        self.predictions = predictions
        self.cache: dict[Hashable, Any] = {}
        """For work that several parts want, and the first of them does."""

    def on(self, views: Sequence[Tensor]) -> Pass:
        """Returns itself if these are its views, and otherwise a pass over them that moves no statistics."""
        return self if _same(views, self.views) else Pass(self.network, views, self.seed, False, self.options)

    def _find_constants(self, layers: tuple[str, ...]) -> None:
        if self.keeps_graph and set(layers) <= set(self.options.layers):
            with torch.enable_grad():
                self.graph  # noqa: B018
        else:
            super()._find_constants(layers)


class Penalty(NamedTuple):
    """The step follows `weight` times the sum of the gradient of `loss` and `gradient`."""

    weight: float | Tensor
    loss: Tensor
    """A scalar, which is logged."""
    gradient: Tensor | None = None
    """[P], a part of the gradient that has been taken already: this process's share, as with `all_reduce=False`."""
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
        self._goals = {(name, index): each for name, goal in goals.items() for index, each in enumerate(_chain(goal))}
        self._combine = next(iter(goals.values())).combine
        self._modules = modules or {}
        self._penalties = penalties or {}
        self._pass_of = _share_passes(clean, self._goals)
        self._passes = list(dict.fromkeys(self._pass_of.values()))
        self.forward = self._passes[0]
        """The objective's pass."""
        self.last_terms: Terms = {}
        """The terms from the last evaluation of the whole loss."""
        self.module_gradients: dict[str, Tensor] = {}
        """The gradient of each part's own module, from that same evaluation."""
        self.gradient_norms: Terms = {}
        """The norm of each term's gradient, with its weight, at the unperturbed weights."""

    def gradient(self, perturbation: Tensor | None = None, terms: Collection[str] | None = None) -> Tensor:
        """Returns the gradient [P] of the loss, over all processes. It takes a forward and a backward pass.

        Args:
            perturbation: What is added to the weights, shaped as the result of `ascent_grad`.
            terms: The names of the terms to take, as the losses give them. None takes all.
        """
        if not self._combine:
            return self.network.gradient(self.loss(self._outputs(perturbation), terms, perturbation))
        # The graph is cut at the outputs, and each view's backward pass starts from its own rows of their gradient.
        by_view = self.forward.run_by_view(perturbation)
        cut = [output.detach().requires_grad_() for output in joined(by_view)]
        others = {each: each.run(perturbation) for each in self._passes[1:]}
        loss = self.loss({self.forward: cut} | others, terms, perturbation)
        pulls = torch.autograd.grad(loss, cut, retain_graph=True, materialize_grads=True)
        shares = [
            self.network.gradient(torch.stack([(a * b).sum() for a, b in zip(outputs, own, strict=True)]).sum())
            for outputs, *own in zip(by_view, *(pull.split(self.forward.rows) for pull in pulls), strict=True)
        ]
        return self._combine(torch.stack(shares)) + self.network.gradient(loss)

    def ascent_grad(self, perturbation: Tensor | None = None, terms: Collection[str] | None = None) -> Tensor:
        """Returns the gradient to build a perturbation from: [P], or [micro-batches, P] under `perturbation=local`.

        `forward.all_reduce` turns either into the whole batch's gradient.
        """
        if self._combine:
            return self.gradient(perturbation, terms)
        return ascent_grad(self._passes, partial(self.loss, terms=terms, perturbation=perturbation), perturbation)

    def loss(
        self, outputs: Mapping[Pass, Outputs], terms: Collection[str] | None = None, perturbation: Tensor | None = None
    ) -> Tensor:
        """Returns the sum of the terms. The whole loss also renews `last_terms` and `module_gradients`."""
        found = self._terms(outputs, perturbation)
        if terms is not None:
            if unknown := [name for name in terms if name not in found]:
                raise InputError(f"The rule asks for the term '{unknown[0]}'. {suggest(unknown[0], found)}")
            return total({name: found[name] for name in terms})
        self.last_terms = {name: term.detach() for name, term in found.items()}
        loss = total(found)
        for name, module in self._modules.items():
            pieces = torch.autograd.grad(loss, list(module.weights.values()), retain_graph=True, materialize_grads=True)
            self.module_gradients[name] = module.flatten(pieces)
        return loss

    def whole_gradient(self, rule: Callable[[], Tensor] | None, measure: bool = False) -> tuple[Tensor, Terms]:
        """Returns the rule's gradient plus the penalty's, and the terms of both. Frees each graph early.

        With `measure`, it also fills `gradient_norms`, which takes a forward and a backward pass for each term.
        """
        rule = rule or (self.gradient if self._combine else None)
        reuses_clean_graph = not (rule or measure) and self.forward is self.clean
        weighted = {name: penalty.weight * penalty.loss for name, penalty in self._penalties.items()}
        network, joining, taken = self.network, [], []
        for name, penalty in self._penalties.items():
            if penalty.gradient is not None:
                taken.append(penalty.weight * penalty.gradient)
            if weighted[name].requires_grad and reuses_clean_graph and penalty.on_clean_pass:
                joining.append(weighted[name])
            elif weighted[name].requires_grad:  # it takes a backward pass of its own now, which frees its graph
                taken = [reduce(Tensor.add_, taken, network.gradient(weighted[name], all_reduce=False))]
            if measure and taken:
                self.gradient_norms[name] = norm(network.all_reduce(taken[0].clone()))
        if not reuses_clean_graph:
            self.clean.forget_graph()

        if rule:  # which may keep the gradient that it returns, so nothing is added to that in place
            gradient = sum(map(network.all_reduce, taken), rule())
        else:  # the shares are added up first, so one exchange serves all
            share = network.gradient(sum(joining, self.loss(self._outputs(None))), all_reduce=False)
            gradient = network.all_reduce(reduce(Tensor.add_, taken, share))

        if not self.last_terms:  # the rule took only some of them
            self.loss(self._outputs(None))
        if self.network.keeps_statistics and not (self.clean.has_run_unperturbed or self.forward.has_run_unperturbed):
            with torch.no_grad():  # a rule that only ever perturbs would leave BatchNorm's statistics behind
                self.forward.run(None)
        if measure:
            self._measure_terms()
        return gradient, weighted | self.last_terms

    def _measure_terms(self) -> None:
        for name in self.last_terms:
            loss = self.loss(self._outputs(None), [name])
            try:
                self.gradient_norms[name] = norm(self.network.gradient(loss)) if loss.requires_grad else 0 * loss
            except RuntimeError as error:
                # A term that keeps a graph of its own has only one gradient, which the step has taken.
                if "through the graph a second time" not in str(error):
                    raise

    def _outputs(self, perturbation: Tensor | None) -> dict[Pass, Outputs]:
        if perturbation is not None:
            return {each: each.run(perturbation) for each in self._passes}
        outputs = {each: each.graph for each in self._passes}
        for each in self._passes:
            each.forget_graph()  # the backward pass will use it up
        return outputs

    def _terms(self, outputs: Mapping[Pass, Outputs], perturbation: Tensor | None) -> Terms:
        found = []
        for (part, index), goal in self._goals.items():
            forward = self._pass_of[part, index]
            by_layer = dict(zip((None, *forward.options.layers), outputs[forward], strict=True))
            inputs = [_rows_of(goal.views, forward, by_layer[layer]) for layer in (None, *goal.layers)]
            terms = goal.terms(*inputs, *(self.network.weight_at(name, perturbation) for name in goal.weights))
            if not isinstance(terms, dict) or not all(isinstance(t, Tensor) and not t.ndim for t in terms.values()):
                example = "{'mine': losses.mean()}"
                raise InputError(f"The terms of {part} must be scalar tensors by name, as in {example}.")
            found += [(part, name, term) for name, term in terms.items()]
        uses = Counter([*(name for _, name, _ in found), *self._penalties, "total"])
        return {name if uses[name] == 1 else f"{part}/{name}": term for part, name, term in found}


def total(terms: Terms) -> Tensor:
    return torch.stack(list(terms.values())).sum()


def _chain(goal: Goal) -> list[Goal]:
    return [goal, *(_chain(goal.apart) if goal.apart else ())]


def _share_passes(clean: CleanPass, goals: Mapping[Place, Goal]) -> dict[Place, Pass]:
    """Gives each goal the pass of the first goal that has all its views, each at least as often."""
    offered = {name: goal.views for name, goal in goals.items()}
    objective = next(iter(goals))
    if clean.companions and _within(offered[objective], clean.all_views):
        offered[objective] = clean.all_views
    hosts = {name: next(host for host in goals if _within(goal.views, offered[host])) for name, goal in goals.items()}
    passes: dict[Place, Pass] = {}
    for host in dict.fromkeys(hosts.values()):
        layers = dict.fromkeys(layer for name in goals if hosts[name] == host for layer in goals[name].layers)
        views, options = offered[host], ForwardOptions(layers=tuple(layers))
        if passes:
            part, index = host
            seed = seed_for(clean.step_seed, "loss", *([part, index] if index else [part]))
            passes[host] = Pass(clean.network, views, seed, False, options)
        elif goals[host].combine and not clean.network.normalizes_batches:  # which must see all views at once
            passes[host] = PassByView(clean.network, views, seed_for(clean.step_seed, "loss"), True, options)
        elif _same(views, clean.all_views) and layers.keys() <= set(clean.options.layers):
            passes[host] = clean
        else:
            due = not (_same(views, clean.all_views) and clean.has_run_unperturbed)
            passes[host] = Pass(clean.network, views, seed_for(clean.step_seed, "loss"), due, options)
    return {name: passes[host] for name, host in hosts.items()}


def _rows_of(views: Sequence[Tensor], forward: Pass, output: Tensor) -> Tensor:
    if _same(views, forward.all_views):
        return output
    by_view = defaultdict(list)
    for view, rows in zip(forward.all_views, output.split(forward.rows), strict=True):
        by_view[id(view)].append(rows)
    return torch.cat([by_view[id(view)].pop(0) for view in views] or [output[:0]])


def _within(views: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return Counter(map(id, views)) <= Counter(map(id, others))


def _same(views: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return len(views) == len(others) and all(map(is_, views, others))
