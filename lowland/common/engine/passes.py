"""A network on fixed images: the one place that knows of micro-batches and of other processes."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lowland.common.engine.network import DEFAULT_OPTIONS, ForwardOptions, Network
from lowland.common.utils.randomness import seed_for, seeded


class Pass:
    """However often it runs, it sees the same rows and the same dropout masks.

    `views` are this process's images, but the logits are always those of the whole batch, view after view. Only its
    first unperturbed run updates BatchNorm's statistics. A perturbation is a vector or, where it is local, a
    matrix with a row for each micro-batch.
    """

    def __init__(
        self,
        network: Network,
        views: Sequence[Tensor],
        seed: int,
        update_statistics: bool = True,
        options: ForwardOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.network = network
        self.views = views
        self.seed = seed
        self.options = options
        count = network.parallel.micro_batches
        self._cuts = [view.tensor_split(count) for view in views]
        self._statistics_due = set(range(count) if update_statistics else ())
        self._constant: Tensor | None = None

    @property
    def has_run_unperturbed(self) -> bool:
        return self._constant is not None

    def at(self, perturbation: Tensor | None) -> Tensor:
        """The logits of a fresh run at the weights plus `perturbation`."""
        return self._run(perturbation)[0]

    @cached_property
    def logits(self) -> Tensor:
        """The unperturbed logits with their graph, which all terms of the step's final loss share."""
        return self.at(None)

    def forget_graph(self) -> None:
        """Frees the activations behind `logits`, which will run afresh."""
        vars(self).pop("logits", None)

    @property
    def constant(self) -> Tensor:
        """The unperturbed logits with no graph. They cost nothing after any other unperturbed run."""
        with torch.no_grad():
            return self.at(None) if self._constant is None else self._constant

    @torch.enable_grad()
    def ascent_grad(self, loss: Callable[[Tensor], Tensor], perturbation: Tensor | None = None) -> Tensor:
        """The gradient of `loss` of the logits, shaped as a perturbation. Its graph is freed at once."""
        logits, pieces = self._run(perturbation)
        if not self.network.parallel.local:
            return self.network.gradient(loss(logits))
        pulls = zip(pieces, torch.autograd.grad(loss(logits), pieces), strict=True)
        rows = [self.network.gradient((piece * pull).sum(), pooled=False) for piece, pull in pulls]
        return torch.stack(rows) * self.network.parallel.pieces  # as if each piece were a whole batch

    def pooled(self, ascent_grad: Tensor) -> Tensor:
        """The whole batch's gradient, from what `ascent_grad` gave."""
        parallel = self.network.parallel
        return parallel.distributed.all_reduce(ascent_grad.sum(0)) / parallel.pieces if parallel.local else ascent_grad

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

    def _run(self, perturbation: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """The logits of the whole batch, and those of this process's micro-batches."""
        count = self.network.parallel.micro_batches
        # A micro-batch keeps no activations: it is run again in the backward pass, when its turn comes.
        run = (
            partial(checkpoint, self._piece, use_reentrant=False, preserve_rng_state=False)
            if count > 1
            else self._piece
        )
        pieces = [
            run(index, perturbation if perturbation is None or perturbation.ndim == 1 else perturbation[index])
            for index in range(count)
        ]
        logits = self._in_batch_order(pieces)
        if perturbation is None:
            self._constant = logits.detach()
        return logits, pieces

    def _piece(self, index: int, perturbation: Tensor | None) -> Tensor:
        update_statistics = perturbation is None and index in self._statistics_due
        if update_statistics:
            self._statistics_due.remove(index)
        images = torch.cat([cuts[index] for cuts in self._cuts])
        with seeded(seed_for(self.seed, self.network.parallel.distributed.rank, index), self.network.device):
            return self.network.run(images, perturbation, update_statistics, self.options)

    def _in_batch_order(self, pieces: list[Tensor]) -> Tensor:
        distributed = self.network.parallel.distributed
        if len(pieces) == 1 and not distributed.launched:
            return pieces[0]
        by_piece = [piece.split([len(cuts[index]) for cuts in self._cuts]) for index, piece in enumerate(pieces)]
        own = torch.cat([cut for of_view in zip(*by_piece, strict=True) for cut in of_view])
        return torch.cat(
            [of_view.flatten(0, 1) for of_view in distributed.all_gather(own).split(list(map(len, self.views)), dim=1)]
        )
