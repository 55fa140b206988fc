"""Resolves the device, dtype and backend that the user asked for, `auto` included."""

import torch

from engine.errors import InputError, unknown_name
from engine.model.checkpoint import Checkpoint
from engine.model.config import ModelConfig
from engine.model.tensor_parallel import SINGLE_RANK, TensorParallel
from engine.model.weights import stored_dtype
from engine_kernels.contract import BackendUnavailable
from engine_kernels.cpu.backend import has_bfloat16_dot_products
from engine_kernels.reference import Backend
from engine_kernels.select import Target, select_backend

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_backend(
    checkpoint: Checkpoint, tp: TensorParallel, device: str, dtype: str, backend: str
) -> Backend:
    place = choose_device(device)
    if dtype != "auto" and dtype not in _DTYPES:
        raise unknown_name("dtype", dtype, ["auto", *_DTYPES])
    number_type = _DTYPES.get(dtype) or _auto_dtype(stored_dtype(checkpoint), place)
    return backend_for(checkpoint.config, place, number_type, backend, tp)


def backend_for(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, name: str, tp: TensorParallel = SINGLE_RANK
) -> Backend:
    if device.type == "cuda" and dtype == torch.float32:
        torch.set_float32_matmul_precision("highest")  # some containers switch TF32 on
    # Kernels that are built for the largest heads run smaller ones too.
    spec = max((config.attention, *config.attention_layers.values()), key=lambda each: each.head_dim)
    shape = len(tp.local_heads(spec)), len(tp.local_kv_heads(spec)), spec.head_dim
    head_norms = any(each.qk_norm for each in config.attention_layers.values())
    delta_shape = tp.local_shape(config.delta_net) if config.delta_net else None
    target = Target(device, dtype, *shape, config.has_experts, head_norms, delta_shape)
    try:
        return select_backend(name, target)
    except BackendUnavailable as error:
        raise InputError(str(error)) from error


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"unknown device '{name}'; choose auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"cannot run on {name}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _auto_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """The stored dtype where it is fast, else float32. Never a narrower one, which can ruin a model."""
    if device.type == "cpu":
        fast = [torch.bfloat16] if has_bfloat16_dot_products() else []
    else:
        fast = [
            torch.float16,
            *([torch.bfloat16] if torch.cuda.get_device_capability(device) >= (8, 0) else []),
        ]
    return stored if stored in fast else torch.float32
