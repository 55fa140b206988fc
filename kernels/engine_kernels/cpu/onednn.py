"""Linear layers through oneDNN, on a CPU where it is fastest. PyTorch's operators for this are private."""

import torch
from torch import Tensor

from engine_kernels.contract import Linear

_TYPICAL_ROWS = 1024  # guides oneDNN's choice of layout


def supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def pack(layer: Linear) -> Linear:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.contiguous(), _TYPICAL_ROWS)
    return Linear(weight, layer.bias)


def linear(x: Tensor, layer: Linear) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, layer.weight, layer.bias, "none", [], "")
    return out
