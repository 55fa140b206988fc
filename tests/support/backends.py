"""Every backend that can run on this machine, with a GPU or in Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

from engine_kernels.cpu.backend import CpuBackend, products
from engine_kernels.cpu.build import supported_targets
from engine_kernels.gpu import libraries
from engine_kernels.gpu.tiles import Gpu
from engine_kernels.reference import Backend

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
needs_stand_ins = pytest.mark.skipif(
    TRITON_DEVICE == "cuda" or find_spec("triton") is None, reason="stand-ins run beside Triton's interpreter"
)

LIBRARIES = {library.name: library for library in libraries.LIBRARIES}
# These differ from flash-attn 4 and 2 in little but their one call, which test_libraries.py makes.
_NEAR_TWINS = ("flash-attn 3", "PyTorch's FlashAttention")
_CPU_BUILDS = [(name, "bfloat16" if name == "avx512-bf16" else "float32") for name in supported_targets()]
# The interpreter is slow, so only one dtype runs by default.
_TRITON_CASES = [
    pytest.param("triton", dtype, marks=[needs_triton, *[pytest.mark.slow] * (dtype != "float16")])
    for dtype in ("float32", "float16", "bfloat16")
]
KERNEL_CASES = [
    *_CPU_BUILDS,
    ("portable", "bfloat16"),
    ("portable", "float16"),
    *_TRITON_CASES,
]
ALL_CASES = [
    ("reference", "float32"),
    ("reference", "bfloat16"),
    *KERNEL_CASES,
    *(
        pytest.param(name, "float16", marks=[needs_triton, *[pytest.mark.slow] * (name in _NEAR_TWINS)])
        for name in LIBRARIES
    ),
]
TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def each_build(*more, slow_in_triton=False):
    """Runs a test on each build of the kernels. Triton's slow interpreter has one dtype by default."""
    triton = [
        pytest.param("triton", dtype, marks=[needs_triton, *[pytest.mark.slow] * is_slow])
        for dtype, is_slow in (("float16", slow_in_triton), ("float32", True), ("bfloat16", True))
    ]
    return pytest.mark.parametrize(("name", "dtype"), [*more, *_CPU_BUILDS, *triton])


def make_backend(name, dtype, head_dim=64):
    dtype, device = getattr(torch, dtype), torch.device(TRITON_DEVICE)
    if name == "reference":
        return Backend(torch.device("cpu"), dtype)
    if name in supported_targets():
        return CpuBackend(dtype, name, products(dtype)[0])
    from engine_kernels.gpu.backend import TritonBackend
    from engine_kernels.gpu.library_backend import LibraryBackend

    if name == "triton":
        return TritonBackend(device, dtype, head_dim, Gpu.of(device))
    if reason := LIBRARIES[name].unavailable(Gpu.of(device), dtype, head_dim):
        pytest.skip(f"{name} {reason}")
    # As `auto`, so that what the library refuses is checked on its way to Triton.
    library = type(LIBRARIES[name])()
    library.worthwhile_tokens = 1
    library.step = 32  # cuDNN's, so that short prefixes come in several pieces
    return LibraryBackend(device, dtype, head_dim, Gpu.of(device), "auto", [library])
