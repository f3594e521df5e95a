"""One step of FixMatch, FixMatch + IAM, ReMixMatch, SAM and SFT in plain PyTorch, from the papers' equations.

It imports nothing of Lowland. The manual shows it, the benchmark times it, and the tests hold Lowland's step to it.
"""

from collections.abc import Sequence
from math import inf, log

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, kl_div, one_hot, pad
from torch.optim import Optimizer


def fixmatch(
    model: nn.Module,
    optimizer: Optimizer,
    labeled: Tensor,
    labels: Tensor,
    weak: Tensor,
    strong: Tensor,
    threshold: float = 0.95,
) -> None:
    """Takes a step of FixMatch (Sohn et al., arXiv 2001.07685)."""
    # One pass, so that BatchNorm normalizes all three views together.
    logits = model(torch.cat([labeled, weak, strong]))
    of_labeled, of_weak, of_strong = logits.split([len(labeled), len(weak), len(strong)])

    # A confident guess on a weak view is the label of the strong view. The mean is over all unlabeled images.
    confidence, guesses = of_weak.detach().softmax(1).max(1)
    unlabeled_loss = (cross_entropy(of_strong, guesses, reduction="none") * (confidence >= threshold)).mean()

    descend(optimizer, cross_entropy(of_labeled, labels) + unlabeled_loss)


def fixmatch_iam(
    model: nn.Module,
    optimizer: Optimizer,
    labeled: Tensor,
    labels: Tensor,
    weak: Tensor,
    strong: Tensor,
    noise: Sequence[Tensor],
    threshold: float = 0.95,
    beta: float | None = None,
    rho: float = 0.1,
    sigma: float = 3.0,
) -> None:
    """Takes a step of FixMatch + IAM-D (Kim et al., arXiv 2605.31324). `noise` is N(0, 1), shaped as the weights."""
    images = torch.cat([labeled, weak, strong])
    logits = model(images)
    of_labeled, of_weak, of_strong = logits.split([len(labeled), len(weak), len(strong)])
    confidence, guesses = of_weak.detach().softmax(1).max(1)
    unlabeled_loss = (cross_entropy(of_strong, guesses, reduction="none") * (confidence >= threshold)).mean()

    def divergence(clean: Tensor, delta: Sequence[Tensor]) -> Tensor:
        """Returns KL(f(θ) ‖ f(θ + δ)), averaged over the labeled images and the weak views."""
        log_p, log_q = (each[: -len(strong)].log_softmax(1) for each in (clean, run_at(model, images, delta)))
        return kl_div(log_q, log_p, log_target=True, reduction="batchmean")

    # One power iteration from δ ~ N(0, σ² / m) finds the δ of length ρ that changes the predictions most.
    m = sum(piece.numel() for piece in noise)
    start = [(sigma / m**0.5 * piece).requires_grad_() for piece in noise]
    delta = scaled(torch.autograd.grad(divergence(logits.detach(), start), start), rho)

    # δ is now a constant, and the gradient flows through both sides of the KL.
    inconsistency = divergence(logits, delta)
    # The paper's β is fixed. Lowland's default is 1, or as much less as keeps β S at 0.005.
    weight = 0.005 / inconsistency.detach().clamp(min=0.005) if beta is None else beta
    descend(optimizer, cross_entropy(of_labeled, labels) + unlabeled_loss + weight * inconsistency)


def remixmatch(
    model: nn.Module,
    optimizer: Optimizer,
    labeled: Tensor,
    labels: Tensor,
    weak: Tensor,
    strong: Tensor,
    usual: Tensor,
    partners: Tensor,
    shares: Tensor,
) -> None:
    """Takes a step of ReMixMatch (Berthelot et al., arXiv 1911.09785) on even classes, without its auxiliary losses."""
    with torch.no_grad():
        predictions = run_at(model, weak).softmax(1)

    # Dividing by the running mean prediction gives each class its share. Squaring sharpens the guess.
    usual.lerp_(predictions.mean(0), 0.02)
    guesses = (predictions / usual) ** 2
    guesses /= guesses.sum(1, keepdim=True)

    # The labeled and the unlabeled images each count as one mean. Every image is blended with a share of a partner.
    images = torch.cat([labeled, strong])
    targets = torch.cat([one_hot(labels, len(usual)) / len(labels), guesses / len(guesses)])
    images = images.lerp(images[partners], shares.view(-1, 1, 1, 1))
    targets = targets.lerp(targets[partners], shares.view(-1, 1))

    descend(optimizer, -(targets * model(images).log_softmax(1)).sum())


def sam(model: nn.Module, optimizer: Optimizer, images: Tensor, labels: Tensor, rho: float = 0.05) -> None:
    """Takes a step of SAM (Foret et al., arXiv 2010.01412). The labels may be soft."""
    # ε = ρ g / ‖g‖ raises the loss most, to first order. Only this pass moves BatchNorm's statistics.
    gradient = torch.autograd.grad(cross_entropy(model(images), labels), list(model.parameters()))
    epsilon = scaled(gradient, rho)

    # The step starts at θ, and follows the gradient at θ + ε.
    descend(optimizer, cross_entropy(run_at(model, images, epsilon), labels))


def sft(
    model: nn.Module,
    optimizer: Optimizer,
    refiner: nn.Module,
    refiner_optimizer: Optimizer,
    images: Sequence[Tensor],
    labels: Sequence[Tensor],
    pair: Sequence[int],
    alpha: float,
    rho: float = 0.05,
    lambda1: float = 0.5,
    lambda2: float = 0.5,
    as_printed: bool = False,
) -> None:
    """Takes a step of SFT (Li et al., arXiv 2412.13573), on a batch from each domain. `pair` holds d and d'."""
    logits = refiner(torch.cat([*images])).split([len(each) for each in images])
    soft = [each.softmax(1) for each in logits]
    projected = [project(each.detach(), true, alpha) for each, true in zip(logits, labels, strict=True)]

    if as_printed:  # the model learns the refiner's own labels, on domain d alone
        sam(model, optimizer, images[pair[0]], soft[pair[0]].detach(), rho)
    else:
        sam(model, optimizer, torch.cat([*images]), torch.cat(projected), rho)

    def sharpness(domain: int) -> Tensor:
        """Returns L(θ + ε) - L(θ) at the new θ. Only the soft labels carry a gradient."""
        clean = run_at(model, images[domain])
        gradient = torch.autograd.grad(cross_entropy(clean, soft[domain].detach()), list(model.parameters()))
        with torch.no_grad():
            perturbed = run_at(model, images[domain], scaled(gradient, rho))
        return cross_entropy(perturbed, soft[domain]) - cross_entropy(clean.detach(), soft[domain])

    # The refiner keeps its labels near their projections, and the model's loss flat, and equally so in d and d'.
    pce = sum(map(cross_entropy, logits, projected))
    first, second = map(sharpness, pair)
    descend(refiner_optimizer, pce + lambda1 * first + lambda2 * (first - second).abs())


def project(logits: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """Returns the q with the least KL(q ‖ softmax(logits)) whose true class is at least α times any other."""
    log_p, true = logits.log_softmax(1), labels[:, None]
    # The j likeliest rivals are cut down to q_true / α, for the j that gives the largest q_true.
    rivals = (log_p + log(alpha)).scatter(1, true, -inf).sort(1, descending=True).values[:, :-1]
    j = torch.arange(log_p.shape[1]).to(log_p)
    top = ((alpha * log_p.gather(1, true) + pad(rivals.cumsum(1), (1, 0))) / (alpha + j)).amax(1, keepdim=True).exp()
    q = log_p.exp().minimum(top / alpha).scatter(1, true, top)
    return q / q.sum(1, keepdim=True)


def run_at(model: nn.Module, images: Tensor, offset: Sequence[Tensor] | None = None) -> Tensor:
    """Returns the logits at θ + `offset`. BatchNorm's running statistics stay as they are."""
    tensors = {name: buffer.clone() for name, buffer in model.named_buffers()}
    if offset is not None:
        tensors |= {name: w + piece for (name, w), piece in zip(model.named_parameters(), offset, strict=True)}
    return functional_call(model, tensors, images)


def scaled(pieces: Sequence[Tensor], length: float) -> list[Tensor]:
    """Scales a vector, given as a tensor for each weight, to this length."""
    factor = length / torch.stack([piece.norm() for piece in pieces]).norm().clamp(min=1e-12)
    return [factor * piece for piece in pieces]


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    """Takes the optimizer's step down the loss."""
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def update_average(average: nn.Module, model: nn.Module, decay: float) -> None:
    """Moves the moving average of the weights and of BatchNorm's statistics, after a step."""
    for mean, latest in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        if mean.is_floating_point():
            mean.lerp_(latest, 1 - decay)
