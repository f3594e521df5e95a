"""Logistic regression on a frozen encoder's features."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


@torch.enable_grad()
def fit_head(features: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    """Minimizes the summed cross-entropy plus ‖W‖² / 2 on standardized features, and folds their scaling in."""
    deviation, mean = torch.std_mean(features.double(), 0, correction=0)
    deviation = deviation.where(deviation > 1e-6 * deviation.max(), torch.inf)  # a constant feature says nothing
    inputs = (features - mean) / deviation
    weight, bias = (inputs.new_zeros(shape).requires_grad_() for shape in ((classes, len(mean)), (classes,)))
    solver = torch.optim.LBFGS([weight, bias], max_iter=300, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        value = cross_entropy(inputs @ weight.T + bias, labels) + weight.square().sum() / (2 * len(labels))
        value.backward()
        return value

    solver.step(loss)
    head = nn.utils.skip_init(nn.Linear, len(mean), classes)
    head.load_state_dict({"weight": weight / deviation, "bias": bias - (weight / deviation) @ mean})
    return head
