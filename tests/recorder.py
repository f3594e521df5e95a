"""Stands in for CUDA graphs on a CPU. As in a real one, a replay repeats the operations on the very same memory."""

from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lowland.utils.randomness import reseeded, seed_at, seeding_with

aten = torch.ops.aten
HOST_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
MASKED = {aten.index, aten.index_put, aten.index_put_}


def reads_the_device(operation, arguments):
    by_mask = operation.overloadpacket in MASKED and any(i is not None and i.dtype == torch.bool for i in arguments[1])
    return by_mask or operation.overloadpacket in HOST_READS


class NoConversions(TorchFunctionMode):
    """These reach no operation."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        assert function not in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu), "it reads the device"
        return function(*arguments, **(keywords or {}))


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events, self.draws, self.depth = [], 0, 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert not reads_the_device(operation, arguments), f"{operation} reads the device"
        assert operation.overloadpacket is not aten.lift_fresh, "it copies from the host"
        assert self.depth or torch.Tag.nondeterministic_seeded not in operation.tags, f"{operation} is not seeded"
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords or {}))
        result = operation(*arguments, **(keywords or {}))
        if operation.namespace != "profiler" and not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.events.append((operation, *given, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    @contextmanager
    def seeded(self, seed, device):
        self.events.append(("enter", seed))
        self.draws, self.depth = self.draws + 1, self.depth + 1
        try:
            with reseeded(seed, device):
                yield
        finally:
            self.events.append(("exit",))
            self.depth -= 1

    @torch.no_grad()
    def replay(self, step):
        blocks = []
        for operation, *rest in self.events:
            if operation == "enter":
                blocks.append(ExitStack())
                blocks[-1].enter_context(reseeded(seed_at(rest[0], step), None))
            elif operation == "exit":
                blocks.pop().close()
            else:
                arguments, keywords, recorded = rest
                for place, value in zip(*map(tree_leaves, (recorded, operation(*arguments, **keywords))), strict=True):
                    if isinstance(value, torch.ScriptObject):
                        torch.distributed.Work.unbox(value).wait()
                    elif isinstance(value, torch.Tensor) and value.data_ptr() != place.data_ptr():
                        place.copy_(value)


class RecordedGraphs:
    """In place of `CudaGraphs`."""

    def __init__(self, device):
        pass

    @staticmethod
    def supports(device):
        return True

    def has_room(self):
        return True

    def warming_up(self):
        return nullcontext()

    def capture(self, work, draws):
        with Recording() as recording, NoConversions(), seeding_with(recording.seeded):
            work()
        assert recording.draws == draws
        return recording.replay


def use_recorder(monkeypatch, graphs=RecordedGraphs):
    monkeypatch.setattr("lowland.common.capture.CudaGraphs", graphs)
