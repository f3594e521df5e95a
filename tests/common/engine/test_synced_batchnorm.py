from copy import deepcopy

import pytest
import torch
from torch import nn

from lowland.common.engine.synced_batchnorm import SyncedBatchNorm
from lowland.utils.distributed import SINGLE_PROCESS
from tests.helpers import CPU


def check_batchnorm(distributed, device, dtype):
    """Each process's share, synchronized, against torch's own BatchNorm on the whole batch."""
    for layer, shape in ((nn.BatchNorm2d(3), (8, 3, 4, 5)), (nn.BatchNorm1d(3, affine=False), (8, 3))):
        torch.manual_seed(0)
        whole = layer.to(device)
        for weight in whole.parameters():
            nn.init.normal_(weight)
        synced, own = deepcopy(whole), distributed.shard(8)
        features, pull = (3 + 2 * torch.randn(shape)).to(device, dtype), torch.randn(shape, device=device)
        everything, share = features.float().clone().requires_grad_(), features[own].requires_grad_()
        expected = whole(everything)
        with SyncedBatchNorm(distributed):
            found = synced(share)
        assert "_Normalize" in found.grad_fn.name()
        (expected * pull).sum().backward(), (found * pull[own]).sum().backward()

        tolerance = dict.fromkeys(("atol", "rtol"), 1e-5 if dtype == torch.float32 else 5e-2)
        torch.testing.assert_close(found.float(), expected[own], **tolerance)
        torch.testing.assert_close(share.grad.float(), everything.grad[own], **tolerance)
        torch.testing.assert_close(synced.state_dict(), whole.state_dict())
        for ours, theirs in zip(synced.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(distributed.all_reduce(ours.grad), theirs.grad, **tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_alone_it_is_torchs(dtype):
    check_batchnorm(SINGLE_PROCESS, CPU, dtype)
