"""Picks the backend for a device."""

import logging
from importlib.util import find_spec

import torch

from engine_kernels.contract import BackendUnavailable
from engine_kernels.cpu.backend import CpuBackend
from engine_kernels.reference import Backend

log = logging.getLogger(__name__)


def select_backend(name: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> Backend:
    """A backend named outright runs or raises. `auto` falls back to the reference, with a warning."""
    if name == "auto":
        try:
            return select_backend("cpu" if device.type == "cpu" else "triton", device, dtype, head_dim)
        except BackendUnavailable as reason:
            log.warning("%s. Running on the reference backend, which is several times slower.", reason)
            return Backend(device, dtype)
    if name == "reference":
        return Backend(device, dtype)
    if name == "cpu":
        if device.type != "cpu":
            raise BackendUnavailable(f"the cpu backend cannot run on {device}")
        return CpuBackend(dtype)
    if name == "triton":
        return _triton_backend(device, dtype, head_dim)
    raise BackendUnavailable(f"there is no backend '{name}'; choose auto, triton, cpu or reference")


def _triton_backend(device: torch.device, dtype: torch.dtype, head_dim: int) -> Backend:
    if find_spec("triton") is None:
        raise BackendUnavailable("Triton is not installed")
    from engine_kernels.gpu.backend import TritonBackend, interpreting

    if device.type == "cpu" and not interpreting():
        raise BackendUnavailable("the triton backend needs a GPU, or TRITON_INTERPRET=1 for its interpreter")
    if dtype == torch.bfloat16 and interpreting():
        raise BackendUnavailable("Triton's interpreter computes bfloat16 wrongly; use float32 or float16")
    return TritonBackend(device, dtype, head_dim)
