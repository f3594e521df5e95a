"""What embedding in bf16 costs `ssl/dinov2`: `python -m scripts.studies.bf16_accuracy CIFAR10 [KEY=VALUE ...]`."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lowland.data.split import fair_sample, keep_labels
from lowland.models.embedding import embed
from lowland.run.experiment import draw_experiment
from lowland.run.recipes import load_recipe
from lowland.run.stages.backbone import first_backbone
from lowland.utils import hardware
from lowland.utils.process import tune_process
from scripts.studies.neighbors import LABELS, TEST_IMAGES, accuracies, show

POOL, SEEDS = 2000, 20
aten = torch.ops.aten
PRODUCTS = aten.addmm, aten.mm, aten.convolution, aten._scaled_dot_product_flash_attention_for_cpu


class ProductsInFp32(TorchDispatchMode):
    """Multiplies bf16 values in fp32 and rounds the result, as the instructions do that this CPU may lack."""

    def __torch_dispatch__(self, operation: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(operation, "overloadpacket", None) not in PRODUCTS or args[0].dtype != torch.bfloat16:
            return operation(*args, **(kwargs or {}))
        result = operation(*tree_map_only(Tensor, Tensor.float, args), **(kwargs or {}))
        return tree_map_only(Tensor, Tensor.bfloat16, result)


def main() -> None:
    tune_process()
    experiment = draw_experiment(load_recipe("ssl/dinov2", f"data.source={sys.argv[1]}", *sys.argv[2:]))
    table, backbone = experiment.table, first_backbone(experiment, hardware.best_device())
    pool, test = fair_sample(table, experiment.split.pool, POOL), fair_sample(table, experiment.split.test, TEST_IMAGES)
    rows, labeled = np.concatenate([pool, test]), [keep_labels(table, pool, LABELS, seed) for seed in range(SEEDS)]
    full = embed(replace(backbone, precision="fp32"), table, rows, workers=0)
    with nullcontext() if hardware.best_precision(backbone.device) == "bf16" else ProductsInFp32():
        half = embed(replace(backbone, precision="bf16"), table, rows, workers=0)
    print(f"Cosines from {torch.cosine_similarity(full.values, half.values).min():.4f}")
    in_fp32, in_bf16 = (accuracies(each, table, pool, labeled, [test]) for each in (full, half))
    show("fp32", in_fp32)
    show("bf16, less that", in_bf16 - in_fp32)


if __name__ == "__main__":
    main()
