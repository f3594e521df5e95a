import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lowland.common.engine.network import Network, ParallelConfig
from lowland.common.engine.passes import Pass
from tests.helpers import PLAIN, flat_gradient, gradients_of, make_step, moved, noisy_net, tiny


def gradient_of(*arguments):
    step, (batch,) = make_step(*arguments)
    return gradients_of(step, batch).model, step.network.model, batch


@pytest.mark.parametrize("method", ["fixmatch+iam", "fixmatch+iam-s", "sam+iam"])
@pytest.mark.parametrize("micro_batch", [1, 3])
def test_micro_batches_change_no_gradient_under_a_shared_perturbation(method, micro_batch):
    arguments = tiny("domaingen", method, PLAIN, "batch_size=5")
    torch.testing.assert_close(gradient_of(*arguments, f"micro_batch={micro_batch}")[0], gradient_of(*arguments)[0])


def test_a_local_perturbation_is_sam_on_each_micro_batch():
    found, model, batch = gradient_of(*tiny("ssl", "sam", PLAIN, "sam.rho=0.5", "micro_batch=2", "perturbation=local"))
    expected = 0
    for images, labels in zip(batch.labeled[0].chunk(2), batch.labels.chunk(2), strict=True):
        ascent_grad = flat_gradient(cross_entropy(model(images), labels), model)
        uphill = moved(model, 0.5 * ascent_grad / ascent_grad.norm())
        expected += flat_gradient(cross_entropy(uphill(images), labels), uphill) / 2
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("local", [False, True])
def test_a_micro_batch_runs_again_with_its_own_masks_and_moves_the_statistics_once(local):
    model, images = noisy_net(3, 1), torch.randn(1, 1, 8, 8).repeat(6, 1, 1, 1)
    network = Network(model, parallel=ParallelConfig(micro_batches=3, local=local))
    forward = Pass(network, [images], seed=0)
    logits = forward.logits
    assert torch.equal(logits, forward.at(0 * forward.noise(0)))
    assert not torch.equal(logits[:2], logits[2:4])

    gradient, direction = network.gradient(logits.sum()), torch.zeros(network.size)
    direction[-195:] = torch.randn(195)  # the head, in which the logits are linear
    assert (gradient @ direction).item() == pytest.approx((forward.at(direction) - logits).sum().item(), rel=1e-3)
    assert model[1].num_batches_tracked == 3


def test_micro_batches_keep_no_activations():
    def saved_values(micro_batches):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            Pass(
                Network(noisy_net(3, 1), parallel=ParallelConfig(micro_batches=micro_batches)),
                [torch.randn(8, 1, 8, 8)],
                0,
            ).at(None)
        return sum(sizes)

    assert saved_values(4) < saved_values(1) / 20


def test_a_perturbed_pass_of_a_gray_channels_last_model_has_the_clean_dropout_masks():
    """A kernel with one input channel fits either layout, and its strides decide that of the layer's output."""
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.Dropout(0.5), nn.Flatten(), nn.Linear(144, 3)
    network = Network(nn.Sequential(*layers).to(memory_format=torch.channels_last))
    forward = Pass(network, [torch.randn(5, 1, 8, 8)], seed=0)
    torch.testing.assert_close(forward.at(torch.zeros(network.size)), forward.constant)
