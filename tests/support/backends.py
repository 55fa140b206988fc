"""Every backend that can run on this machine."""

from importlib.util import find_spec

import pytest
import torch

from engine_kernels.cpu.backend import CpuBackend
from engine_kernels.cpu.build import supported_targets
from engine_kernels.reference import Backend
from engine_kernels.select import select_backend

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")

CPU_CASES = [(target, "bfloat16" if target == "avx512-bf16" else "float32") for target in supported_targets()]
CPU_CASES += [("portable", "bfloat16"), ("portable", "float16")]
# The interpreter cannot compute in bfloat16.
_TRITON_DTYPES = ["float32", "float16", *["bfloat16"] * (TRITON_DEVICE == "cuda")]
ALL_CASES = [
    ("reference", "float32"),
    ("reference", "bfloat16"),
    *CPU_CASES,
    *(pytest.param("triton", dtype, marks=needs_triton) for dtype in _TRITON_DTYPES),
]
TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def make_backend(name, dtype, head_dim=64):
    dtype = getattr(torch, dtype)
    if name == "reference":
        return Backend(torch.device("cpu"), dtype)
    if name == "triton":
        return select_backend(name, torch.device(TRITON_DEVICE), dtype, head_dim)
    return CpuBackend(dtype, name)
