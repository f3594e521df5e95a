"""A network on fixed images: the one place that knows of micro-batches and of other processes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, reduce
from operator import add

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lowland.common.engine.network import DEFAULT_OPTIONS, ForwardOptions, Network, Outputs
from lowland.models.layers import FEATURES
from lowland.utils.randomness import seed_for, seeded


class Pass:
    """A forward pass that sees the same rows and the same dropout masks however often it runs.

    `views` are this process's images, but the outputs are always those of the whole batch, view after view. Only its
    first unperturbed run updates BatchNorm's statistics. A perturbation is a vector or, where it is local, a matrix
    with a row for each micro-batch.

    `companions` are further views in the same batch, so BatchNorm normalizes them together with `views`. Only `run`
    and `graph` return their rows, which come last.
    """

    def __init__(
        self,
        network: Network,
        views: Sequence[Tensor],
        seed: int,
        update_statistics: bool = True,
        options: ForwardOptions = DEFAULT_OPTIONS,
        companions: Sequence[Tensor] = (),
    ) -> None:
        self.network = network
        self.views = views
        self.companions = companions
        self.all_views = [*views, *companions]
        self.seed = seed
        self.options = options
        count = network.parallel.micro_batches
        self._cuts = [view.tensor_split(count) for view in self.all_views]
        self._statistics_due = set(range(count) if update_statistics else ())
        self._constants: dict[str | None, Tensor] = {}  # by layer, and the logits under None

    @property
    def constant(self) -> Tensor:
        """The unperturbed logits [N, C], with no gradient. They cost nothing after any other unperturbed run."""
        if not self.has_run_unperturbed:
            self._find_constants(self.options.layers)
        return self._constants[None]

    def outputs(self, layers: Sequence[str]) -> list[Tensor]:
        """Returns each layer's unperturbed output [N, ...], with no gradient. Ask before `constant` to save a run."""
        if not self._constants.keys() >= set(layers):
            self._find_constants(tuple(layers))
        return [self._constants[layer] for layer in layers]

    def logits_and_features(self, for_loss: bool = False) -> tuple[Tensor, Tensor]:
        """Returns `constant` and the head's input [N, F]. If they take a run, `for_loss` keeps its graph to share."""
        if for_loss and not self.has_run_unperturbed:
            self.graph  # noqa: B018
        features = self.outputs([FEATURES])[0]
        return self.constant, features

    @torch.enable_grad()
    def input_gradient(self, loss: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Returns the gradient of `loss` of the logits by each of `views`, as VAT needs."""
        views = [view.detach().requires_grad_() for view in self.views]
        logits = Pass(self.network, views, self.seed, False, self.options, self.companions).logits
        return self.network.input_gradient(loss(logits), views)

    @property
    def has_run_unperturbed(self) -> bool:
        return bool(self._constants)

    @property
    def rows(self) -> list[int]:
        """How many rows of the outputs each of `all_views` has."""
        return [len(view) * self.network.parallel.distributed.world_size for view in self.all_views]

    def run(self, perturbation: Tensor | None) -> Outputs:
        """Runs afresh at the weights plus `perturbation`."""
        return self._run(perturbation, self.options)[0]

    def run_by_view(self, perturbation: Tensor | None) -> list[Outputs]:
        """Returns each view's outputs, with a graph of their own. That takes a run of the whole batch for each."""
        return [[each.split(self.rows)[view] for each in self.run(perturbation)] for view in range(len(self.rows))]

    def at(self, perturbation: Tensor | None) -> Tensor:
        """Returns the logits of a fresh run at the weights plus `perturbation`."""
        return self._without_companions(self.run(perturbation)[0])

    @cached_property
    def graph(self) -> Outputs:
        """The unperturbed outputs with their graph, which all terms of the step's final loss share."""
        return self.run(None)

    @property
    def logits(self) -> Tensor:
        return self._without_companions(self.graph[0])

    def forget_graph(self) -> None:
        """Frees the activations behind `graph`, which will run afresh."""
        vars(self).pop("graph", None)

    def ascent_grad(self, loss: Callable[[Tensor], Tensor], perturbation: Tensor | None = None) -> Tensor:
        """The gradient of `loss` of the logits, shaped as a perturbation."""
        return ascent_grad([self], lambda outputs: loss(self._without_companions(outputs[self][0])), perturbation)

    def all_reduce(self, ascent: Tensor) -> Tensor:
        """Returns the whole batch's gradient, from what `ascent_grad` gave."""
        parallel = self.network.parallel
        return parallel.distributed.all_reduce(ascent.sum(0)) / parallel.pieces if parallel.local else ascent

    def noise(self, seed: int, degrees: float | None = None) -> Tensor:
        """A perturbation of standard normal draws, or of Student's t with these `degrees` of freedom."""
        network, parallel = self.network, self.network.parallel
        shape = (parallel.micro_batches, network.size) if parallel.local else (network.size,)
        with seeded(seed_for(seed, parallel.distributed.rank if parallel.local else 0), network.device):
            normal = torch.randn(shape, dtype=network.dtype, device=network.device)
            if degrees is None:
                return normal
            half = normal.new_full((), degrees / 2)
            return normal * torch.distributions.Gamma(half, half, validate_args=False).sample(shape).rsqrt()

    @torch.no_grad()
    def _find_constants(self, layers: tuple[str, ...]) -> None:
        self._run(None, self.options._replace(layers=layers))

    def _without_companions(self, output: Tensor) -> Tensor:
        return output[: sum(self.rows[: len(self.views)])] if self.companions else output

    def _run(self, perturbation: Tensor | None, options: ForwardOptions) -> tuple[Outputs, list[Outputs]]:
        """The outputs of the whole batch, and those of each of this process's micro-batches."""
        count, run = self.network.parallel.micro_batches, partial(self._piece, options)
        if count > 1:  # a micro-batch keeps no activations: it runs again in the backward pass, when its turn comes
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        shared = perturbation is None or perturbation.ndim == 1
        pieces = [run(index, perturbation if shared else perturbation[index]) for index in range(count)]  # type: ignore[index]
        outputs = [self._in_batch_order(of_layer) for of_layer in zip(*pieces, strict=True)]
        if perturbation is None:
            constants = (self._without_companions(output.detach()) for output in outputs)
            self._constants.update(zip((None, *options.layers), constants, strict=True))
        return outputs, pieces

    def _piece(self, options: ForwardOptions, index: int, perturbation: Tensor | None) -> Outputs:
        update_statistics = perturbation is None and index in self._statistics_due
        if update_statistics:
            self._statistics_due.remove(index)
        images = torch.cat([cuts[index] for cuts in self._cuts])
        with seeded(seed_for(self.seed, self.network.parallel.distributed.rank, index), self.network.device):
            return self.network.run(images, perturbation, update_statistics, options)

    def _in_batch_order(self, pieces: Sequence[Tensor]) -> Tensor:
        distributed = self.network.parallel.distributed
        if len(pieces) == 1 and not distributed.launched:
            return pieces[0]
        by_piece = [piece.split([len(cuts[index]) for cuts in self._cuts]) for index, piece in enumerate(pieces)]
        own = torch.cat([cut for of_view in zip(*by_piece, strict=True) for cut in of_view])
        if own.requires_grad and distributed.world_size > 1:  # see `Network._share_of`
            own.register_hook(lambda gradient: gradient * distributed.world_size)
        by_view = distributed.all_gather(own).split(list(map(len, self.all_views)), dim=1)
        return torch.cat([of_view.flatten(0, 1) for of_view in by_view])


class PassByView(Pass):
    """Runs each view apart, so that a backward pass through one view costs nothing for the others."""

    def __init__(
        self, network: Network, views: Sequence[Tensor], seed: int, update_statistics: bool, options: ForwardOptions
    ) -> None:
        super().__init__(network, views, seed, False, options)
        self.by_view = [
            Pass(network, [view], seed_for(seed, index), update_statistics, options) for index, view in enumerate(views)
        ]

    @property
    def has_run_unperturbed(self) -> bool:
        return self.by_view[0].has_run_unperturbed

    @property
    def constant(self) -> Tensor:
        return torch.cat([each.constant for each in self.by_view])

    def outputs(self, layers: Sequence[str]) -> list[Tensor]:
        return joined([each.outputs(layers) for each in self.by_view])

    def run(self, perturbation: Tensor | None) -> Outputs:
        return joined(self.run_by_view(perturbation))

    def run_by_view(self, perturbation: Tensor | None) -> list[Outputs]:
        return [each.run(perturbation) for each in self.by_view]


def joined(by_view: Sequence[Outputs]) -> Outputs:
    return [torch.cat(of_layer) for of_layer in zip(*by_view, strict=True)]


@torch.enable_grad()
def ascent_grad(
    passes: Sequence[Pass], loss: Callable[[Mapping[Pass, Outputs]], Tensor], perturbation: Tensor | None
) -> Tensor:
    """The gradient of a loss of several passes, shaped as a perturbation. Their graphs are freed at once."""
    network = passes[0].network
    runs = {each: each._run(perturbation, each.options) for each in passes}
    value = loss({each: outputs for each, (outputs, _) in runs.items()})
    if not network.parallel.local:
        return network.gradient(value)
    by_piece = [
        [output for _, pieces in runs.values() for output in pieces[index] if output.requires_grad]
        for index in range(network.parallel.micro_batches)
    ]
    pulls = iter(torch.autograd.grad(value, [output for piece in by_piece for output in piece], materialize_grads=True))
    losses = (reduce(add, [(output * next(pulls)).sum() for output in piece]) for piece in by_piece)
    rows = [network.gradient(of_piece, all_reduce=False) for of_piece in losses]
    return torch.stack(rows) * network.parallel.pieces  # as if each piece were a whole batch
