"""The ONNX file, in fp32 or in int8."""

import json
import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lowland.commands.inference.classifier import Classifier
from lowland.data.decoding import WHITE
from lowland.data.preprocessing import INTERPOLATION
from lowland.utils.messages import InputError, needs_extra

if TYPE_CHECKING:
    import onnx

LARGEST_FILE = 2**31


class Onnx:
    def __init__(self, model: Classifier, quantize_by: Tensor | None) -> None:
        """Given images to `quantize_by`, the model is in int8."""
        if not (find_spec("onnxscript") and find_spec("onnxruntime")):
            raise InputError(needs_extra("Export to ONNX", "onnx"))
        if sum(each.nbytes for each in model.state_dict().values()) > LARGEST_FILE:
            raise InputError("An ONNX file holds 2 GB at most. Use --format timm, or export a student of `distill`.")
        images = model.backbone.preprocessing
        channels, height, width = images.shape
        with _quiet_logs():
            program = torch.onnx.export(
                model,
                (torch.zeros(2, channels, height, width),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=[{0: "batch"}],
                verbose=False,
            )
        assert program is not None
        preprocessing = {
            "color": "RGB" if channels == 3 else "gray",
            "orientation": "upright, by the EXIF tag",
            "transparency": "on white",
            "size": [height, width],
            "resize": f"{images.resize}, {INTERPOLATION[images.resize]} with antialiasing",
            "pad_color": images.pad_color,
            "layout": "NCHW",
            "range": [0, 1],
            "normalization": "inside the model",
            "pixel_range": model.pixel_range or (0, WHITE),
        }
        for node in program.model.graph:
            node.metadata_props.clear()  # stack traces, with this machine's paths
        self.proto = program.model_proto if quantize_by is None else _quantized(program.model_proto, quantize_by)
        self.about = {"classes": model.classes, "preprocessing": preprocessing}

    def files(self, thresholds: dict[str, Any]) -> dict[str, bytes]:
        del self.proto.metadata_props[:]
        for key, value in (self.about | thresholds).items():
            self.proto.metadata_props.add(key=key, value=json.dumps(value))
        return {"": self.proto.SerializeToString()}

    def runner(self, path: Path) -> Callable[[Tensor], Tensor]:
        """Returns a function that runs the exported file on images from 0 to 1."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _quantized(exported: "onnx.ModelProto", images: Tensor) -> "onnx.ModelProto":
    """Quantizes the convolutions or the matrix products, whichever hold more weights. The head stays as it is.

    A convolution is quick only with fixed ranges, which come from the `images`. A transformer has outliers that fixed
    ranges would clip, so each block of each token gets its own range. Either way, the batch changes no answer.
    """
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    sizes, weights = {each.name: math.prod(each.dims) for each in exported.graph.initializer}, Counter[str]()
    for node in exported.graph.node:
        weights[node.op_type] += sum(sizes.get(name, 0) for name in node.input)
    if weights["Conv"] <= weights["MatMul"]:
        with _quiet_logs():
            head = [exported.graph.node[-1].name]
            quantizer = MatMulNBitsQuantizer(
                exported, 8, 64, is_symmetric=True, accuracy_level=4, nodes_to_exclude=head
            )
            quantizer.process()
        return quantizer.model.model
    batches = ({"images": batch.numpy()} for batch in images.split(8))
    with TemporaryDirectory() as folder, _quiet_logs():
        exact, small = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        del exported.graph.value_info[:]  # the quantizer transposes weights, and would trip over their old shapes
        onnx.save(exported, exact)
        quantization.quantize_static(
            exact,
            small,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            op_types_to_quantize=["Conv", "Relu", "MaxPool", "Add"],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # with all 8 bits of the weights, a processor without VNNI overflows
        )
        return onnx.load(small)


@contextmanager
def _quiet_logs() -> Iterator[None]:
    """Hides the notes of the exporter and the quantizer on their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
