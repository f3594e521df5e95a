"""Pretends a GPU on the CPU, to find code that mixes devices. It cannot see capture, streams, NCCL or compilation.

All is computed on the CPU. A storage that was sent to `cuda` is marked, and tensors answer by that mark.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lowland.common.capture import CudaGraphs
from lowland.data import loading

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
ACROSS_DEVICES = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "__set__"}
TAKE_ONLY_A_SHAPE = {"view_as", "expand_as", "reshape_as"}
TAKE_HOST_INDICES = {"__getitem__", "__setitem__", "index_put", "index_put_"}


class Mismatch(AssertionError):
    """Not a RuntimeError, which the code under test might catch."""


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return any(getattr(part.untyped_storage(), "on_gpu", False) for part in _dense_parts(tensor))


def _dense_parts(tensor):
    if tensor.layout == torch.strided:
        return [tensor]
    return [tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()]


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _marked(result, but=()):
    """Marks each tensor of a result, unless it shares its storage with one of `but`."""
    others = [part.untyped_storage() for tensor in but for part in _dense_parts(tensor)]
    for storage in (part.untyped_storage() for tensor in _tensors(result) for part in _dense_parts(tensor)):
        if not any(storage is other for other in others):
            storage.on_gpu = True
    return result


def _is_gpu(place):
    return on_gpu(place) if isinstance(place, Tensor) else torch.device(place).type == "cuda"


class PretendedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = 0
        """How many ran on the GPU."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), dict(keywords or {})
        if name == "__get__" and function.__self__ in (Tensor.device, Tensor.is_cuda, Tensor.is_cpu):
            there = on_gpu(arguments[0])
            answers = {"device": GPU if there else CPU, "is_cuda": there, "is_cpu": not there}
            return answers[function.__self__.__name__]
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._moved(name, *arguments, **keywords)
        if name == "pin_memory":
            return arguments[0]
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*arguments, **keywords)

        tensors = _tensors((arguments, keywords))
        there = [tensor for tensor in tensors if on_gpu(tensor)]
        here = [tensor for tensor in tensors if not on_gpu(tensor)]
        if name in TAKE_ONLY_A_SHAPE:
            return function(*arguments, **keywords)
        if (place := keywords.get("device")) is not None:
            result = function(*arguments, **keywords | {"device": CPU if _is_gpu(place) else place})
            self._check_generator(name, keywords, _is_gpu(place))
            if isinstance(result, Tensor) and name in ("as_tensor", "asarray"):
                return self._moved("to", result, place)
            return _marked(result) if _is_gpu(place) else result
        if there:
            self._check_operands(name, arguments, here)
            self._check_generator(name, keywords, True)
            self.operations += 1
        result = function(*arguments, **keywords)
        return _marked(result, but=here) if there else result

    def _check_operands(self, name, arguments, here):
        if name in ("numpy", "__array__"):
            raise Mismatch("NumPy is given a tensor on the GPU")
        if name in TAKE_HOST_INDICES:
            if not on_gpu(arguments[0]) and any(each.ndim and on_gpu(each) for each in _tensors(arguments[1])):
                raise Mismatch("A tensor on the CPU is indexed by one on the GPU")
            by_slices = all(isinstance(each, slice | int | type(...) | None) for each in tree_leaves(arguments[1]))
            values = _tensors(arguments[2:])
            if not by_slices and any(each.ndim and on_gpu(each) != on_gpu(arguments[0]) for each in values):
                raise Mismatch("Indexed values are set from another device")
        elif name not in ACROSS_DEVICES and any(tensor.ndim for tensor in here):  # a scalar on the CPU may join
            raise Mismatch(f"{name} has operands on both devices")

    def _check_generator(self, name, keywords, on_the_gpu):
        if on_the_gpu and keywords.get("generator") is not None:
            raise Mismatch(f"{name} draws for the GPU from a generator on the CPU")

    def _moved(self, name, tensor, *arguments, **keywords):
        places = [each for each in arguments if isinstance(each, Tensor | torch.device | str)]
        place = {"cuda": GPU, "cpu": CPU}.get(name) or keywords.pop("device", None) or next(iter(places), tensor)
        dtypes = [getattr(each, "dtype", each) for each in arguments if isinstance(each, Tensor | torch.dtype)]
        dtype = keywords.pop("dtype", None) or next(iter(dtypes), tensor.dtype)
        copies = keywords.pop("copy", False) or _is_gpu(place) != on_gpu(tensor)
        result = tensor.to(dtype, copy=copies, **keywords)
        return _marked(result) if _is_gpu(place) else result


def pretend_gpu(monkeypatch):
    """Returns the mode to run in. A mode belongs to one thread, so a pool of threads escapes it."""
    stand_ins = {
        "get_device_capability": lambda _: (7, 5),
        "get_device_name": lambda _: "a pretended GPU",
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda _=None: None,
        "default_generators": (torch.Generator(),),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("lowland.utils.hardware.best_device", lambda asked="auto": CPU if asked == "cpu" else GPU)
    monkeypatch.setattr("lowland.utils.hardware.best_workers", lambda *_, **__: 0)
    monkeypatch.setattr(CudaGraphs, "supports", staticmethod(lambda _: False))
    loader = loading.DataLoader
    monkeypatch.setattr(loading, "DataLoader", lambda *given, **keys: loader(*given, **keys | {"pin_memory": False}))
    return PretendedGpu()
